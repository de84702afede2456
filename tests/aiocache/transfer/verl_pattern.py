"""The calls of verl's trainer, for either package, from Ray actors on two nodes.

A runner calls `init` with the job's config. Rollout and model workers call it with nothing.
"""

import importlib

import numpy as np
import ray
import torch
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

from tests.aiocache.transfer.kinds import plain, rows_of

CONFIG = {
    "enable": True,
    "metrics": {"enabled": False, "port": 0},
    "backend": {
        "storage_backend": "SimpleStorage",
        "SimpleStorage": {"total_storage_size": 1000, "num_data_storage_units": 1},
    },
}


def seen(value):
    if isinstance(value, TensorDict):
        forms = {k: (type(v).__name__, v.ndim, _ragged(v)) for k, v in value.items()}
        return list(value.batch_size), forms, {k: plain(rows_of(value, k)) for k in forms}
    return plain(vars(value) | {"_size": len(value)})


def _ragged(column):
    return [n for n, size in enumerate(column.shape) if not isinstance(size, int)]


def batch_of(rows):
    """Tensors of one shape are stacked, and others nested."""

    def column(values):
        if not all(isinstance(value, torch.Tensor) for value in values):
            return NonTensorStack(*values)
        if len({value.shape for value in values}) == 1:
            return torch.stack(values)
        return torch.nested.as_nested_tensor(values, layout=torch.jagged)

    return TensorDict({name: column([row[name] for row in rows]) for name in rows[0]}, len(rows))


def trajectory(uid, length):
    return {
        "uid": uid,
        "prompts": torch.arange(3),
        "responses": torch.arange(length),
        "position_ids": torch.arange(4 * (3 + length)).reshape(4, -1),
        "rm_scores": torch.full((length,), 0.5, dtype=torch.bfloat16),
        "num_turns": length,
        "index": torch.tensor(length),
        "routed_experts": torch.ones(length, 2, 2, dtype=torch.uint8) if length % 2 else None,
        "raw_prompt": {"messages": [{"role": "user", "content": uid}]},
        "multi_modal_inputs": {"pixel_values": torch.ones(2, length)},
        "extra_fields": {"reward_extra_info": {"acc": 1.0}, "scores": np.arange(length)},
    }


class Member:
    def __init__(self, package, *config):
        self.tq = importlib.import_module(package)
        self.tq.init(*config)

    async def roll_out(self, uid, sessions):
        await self.tq.async_kv_put(key=uid, partition_id="train", tag={"status": "running"})
        metas = []
        for session, lengths in enumerate(sessions):
            metas.append(
                await self.tq.async_kv_batch_put(
                    keys=[f"{uid}_{session}_{n}" for n in range(len(lengths))],
                    fields=batch_of([trajectory(uid, length) for length in lengths]),
                    tags=[{"status": "success", "seq_len": n, "steps": None} for n in lengths],
                    partition_id="train",
                )
            )
        await self.tq.async_kv_put(key=uid, partition_id="train", tag={"status": "finished"})
        return list(map(seen, metas))

    async def compute(self, batch):
        client = self.tq.get_client()
        meta = await client.async_kv_retrieve_meta(batch.keys, batch.partition_id, create=False)
        meta = meta.select_fields(batch.fields)
        meta.extra_info = batch.extra_info
        data = await client.async_get_data(meta)
        output = TensorDict({"log_probs": data["responses"] * -0.5}, len(meta))
        meta = await client.async_put(data=output, metadata=meta)
        meta.extra_info = {}
        return meta, seen(data)

    def leave(self):
        self.tq.get_client().close()


class Runner:
    def train(self, package, nodes, folder):
        tq, notes = Member(package, OmegaConf.create(CONFIG)).tq, []
        workers = [on(node, Member).remote(package) for node in nodes]
        prompts = batch_of([{"uid": uid, "raw_prompt": {"text": uid}} for uid in "ab"])
        tags = [{"is_prompt": True, "status": "pending"}] * 2
        notes.append(seen(tq.kv_batch_put(list("ab"), "train", prompts, tags)))
        notes += ray.get(workers[0].roll_out.remote("a", [[1], [3, 5]]))
        notes += ray.get(workers[1].roll_out.remote("b", [[2, 2], [4, 1]]))
        notes.append(listed := tq.kv_list())
        tq.save_checkpoint(folder, metadata={"global_steps": 1})
        tq.kv_clear(partition_id="train", keys=["a", "b", "unknown"])
        keys = sorted(key for key in listed["train"] if "_" in key)
        notes += [seen(tq.kv_batch_get(some, "train")) for some in (keys, keys[:3], keys[3:5])]
        notes.append(seen(tq.kv_batch_get(keys[0], "train", ["rm_scores", "unknown"])))
        notes.append(seen(tq.kv_batch_get(keys, "train", "unknown")))
        batch = tq.KVBatchMeta(keys, [listed["train"][key] for key in keys], "train")
        batch.fields, batch.extra_info = ["responses", "position_ids"], {"temperature": 1.0}
        batch.reorder([3, 4, 0, 6, 1, 2, 5])
        notes += map(seen, [*batch.chunk(3), batch.select_keys(keys[:2])])
        notes.append(seen(tq.KVBatchMeta.concat(batch.chunk(9))))
        parts = zip(workers, batch.chunk(2), strict=True)
        metas, inputs = zip(*ray.get([w.compute.remote(part) for w, part in parts]), strict=True)
        meta, client = tq.BatchMeta.concat([*metas, tq.BatchMeta.empty()]), tq.get_client()
        notes += [*inputs, meta.field_names, client.kv_retrieve_keys(meta.global_indexes, "train")]
        data = tq.kv_batch_get(batch.keys, "train", ["log_probs", "prompts"])
        notes += [seen(data), data["prompts"].to_padded_tensor(padding=0).tolist()]
        data["old_log_probs"] = data.pop("log_probs")
        batch = tq.kv_batch_put(batch.keys, "train", fields=data.select("old_log_probs"))
        notes += [seen(batch), seen(tq.kv_batch_get_by_meta(batch, "old_log_probs"))]
        row = {"ids": torch.arange(2), "score": torch.tensor(1.0), "text": "t", "array": np.ones(2)}
        notes += [seen(tq.kv_put("pad", "val", row)), seen(tq.kv_batch_get("pad", "val"))]
        inserted = client.get_meta(["x"], 2, "other", mode="insert")
        notes.append([inserted.size, inserted.is_ready, inserted.field_names])
        tq.kv_clear(keys=keys, partition_id="train")
        notes += [tq.kv_list("train"), tq.kv_list("none"), tq.get_metrics_endpoint()]
        tq.load_checkpoint(folder)
        notes += [tq.kv_list(), seen(tq.kv_batch_get(["b", "a"], "train"))]
        notes.append(seen(tq.kv_batch_get(keys, "train")))
        ray.get([worker.leave.remote() for worker in workers])
        tq.close()
        return notes


def on(node, actor):
    place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)
    return ray.remote(num_cpus=0, scheduling_strategy=place)(actor)
