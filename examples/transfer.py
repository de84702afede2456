"""Rollout, reward and training in three processes, which meet through a transfer queue.

The policy is a table of logits, and it learns to answer a digit with the next one. Each stage adds
columns to the same rows and fetches only those that it needs. New weights go back through the queue
too. It needs nothing but numpy.
"""

import multiprocessing
import sys

import numpy as np

import aiocache.transfer as tq

DIGITS, GROUP, STEPS, RATE = 10, 8, 12, 2.0
ROWS = DIGITS * GROUP


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rollout() -> None:
    client, chance = tq.get_client(), np.random.default_rng(0)
    for step in range(STEPS):
        meta = client.get_meta(["logits"], DIGITS, "weights", task_name="rollout")
        policy = softmax(client.get_data(meta)["logits"])
        client.clear_samples(meta)
        for digit in range(DIGITS):
            answers = chance.choice(DIGITS, GROUP, p=policy[digit])
            group = {"prompt": np.full(GROUP, digit), "answer": answers}
            client.put(group, partition_id=f"step {step}")


def reward() -> None:
    client = tq.get_client()
    for step in range(STEPS):
        for _ in range(ROWS // 16):
            # If this process died in the block, another could take the rows over.
            with client.lease(["prompt", "answer"], 16, f"step {step}", "reward") as meta:
                data = client.get_data(meta)
                right = data["answer"] == (data["prompt"] + 1) % DIGITS
                client.put({"reward": right.astype(np.float32)}, meta)


def train() -> None:
    tq.init(sampler=tq.GRPOGroupNSampler(GROUP))  # This stage needs whole groups.
    client, logits = tq.get_client(), np.zeros((DIGITS, DIGITS))
    for step in range(STEPS):
        client.put({"logits": logits}, partition_id="weights")
        total = 0.0
        for _ in range(DIGITS):
            fields = ["prompt", "answer", "reward"]
            data = client.get_data(
                client.get_meta(fields, GROUP, f"step {step}", task_name="train")
            )
            advantage = data["reward"] - data["reward"].mean()
            np.add.at(logits, (data["prompt"], data["answer"]), RATE * advantage)
            total += data["reward"].sum()
        client.clear_partition(f"step {step}")
        print(f"step {step:2}: mean reward {total / ROWS:.2f}", flush=True)


def main() -> None:
    tq.init()  # The stages are our descendants, so they find this queue.
    context = multiprocessing.get_context("spawn")
    stages = [context.Process(target=stage) for stage in (rollout, reward, train)]
    for stage in stages:
        stage.start()
    for stage in stages:
        stage.join()
    tq.close()
    sys.exit(int(any(stage.exitcode for stage in stages)))


if __name__ == "__main__":
    main()
