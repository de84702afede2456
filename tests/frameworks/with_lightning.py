"""One rank of a job under Lightning."""

import logging
import os
import sys
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from aiocache.datasets import ElasticSampler, Lookahead
from aiocache.torch import DataLoader
from tests.frameworks.data import BATCH, Rank

warnings.simplefilter("ignore", UserWarning)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
rank, part = Rank(sys.argv[1]), sys.argv[2]
NODES = int(os.environ.get("WORLD_SIZE", 1))


class Model(lightning.LightningModule):
    def __init__(self, make=None):
        super().__init__()
        self.layer, self.make = torch.nn.Linear(1, 1), make
        self.epochs, self.validations = {}, 0

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).append(batch["x"].tolist())
        return self.layer(batch["x"].float()[:, None]).mean()

    def validation_step(self, batch, index):
        self.validations += index == 0

    def predict_step(self, batch):
        return batch["x"].tolist()

    def configure_optimizers(self):
        if "estimated" in rank.case:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1e-6)


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        assert indices[0] == predictions, (indices, predictions)


def trainer(**options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "num_sanity_val_steps")
    usual = {"devices": 1, "num_nodes": NODES, "strategy": "ddp" if NODES > 1 else "auto"}
    usual |= {"max_epochs": 2, "enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, 0), **usual | options)


def fit(case, make, *, in_hook=False, checkpoint=None, **options):
    rank.case = case
    model, validation = Model(lambda: make(case)), DataLoader([{"x": 0}] * 4)
    loader = None if in_hook else make(case)
    trainer(**options).fit(model, loader, validation, ckpt_path=checkpoint)
    rank.records[case] = list(model.epochs.values())
    rank.records[f"{case} validations"] = model.validations


def ours(case, size=BATCH):
    return DataLoader(rank.urls(case), size, shuffle=True, num_workers=2)


def around(sampler, dataset=rank.urls):
    def make(case):
        batches = sampler(made := dataset(case))
        if not isinstance(batches, ElasticSampler):
            batches = data.BatchSampler(batches, BATCH, drop_last=False)
        return data.DataLoader(made, batch_sampler=Lookahead(batches, made), num_workers=2)

    return make


def elastic(dataset):
    return ElasticSampler(dataset, BATCH)


def elastic_alone(case):
    return data.DataLoader(dataset := rank.urls(case), batch_sampler=elastic(dataset))


def own_sampler(case):
    lightning.seed_everything(0, verbose=False)
    return DataLoader(dataset := rank.urls(case), BATCH, sampler=data.RandomSampler(dataset))


def stream(case):
    return data.DataLoader(rank.stream(case), BATCH, num_workers=2)


def saving(name):
    every = {"save_top_k": -1, "dirpath": "."}
    return [
        ModelCheckpoint(filename=name + "-{step}", every_n_train_steps=1, **every),
        ModelCheckpoint(filename=name + "-{epoch}", save_on_train_epoch_end=True, **every),
    ]


def predict():
    for case, make in [
        ("predict ours", lambda case: DataLoader(data.Subset(rank.urls(case), range(89)), BATCH)),
        ("predict sequential", around(data.SequentialSampler)),
        ("predict elastic", around(elastic)),
    ]:
        judge = trainer(callbacks=[Indices("epoch")], enable_checkpointing=False)
        rank.records[case] = judge.predict(Model(), make(case))


def with_fabric(case, loader):
    fabric = lightning.Fabric(accelerator="cpu", devices=1, num_nodes=NODES, strategy="ddp")
    fabric.launch()
    loader = fabric.setup_dataloaders(loader)
    rank.records[case] = [[batch["x"].tolist() for batch in loader] for _ in range(2)]


def uncounted(case):
    return DataLoader(rank.stream(case, "{000..005}.tar"), BATCH)


def stateful(case, spec="set.json"):
    return StatefulDataLoader(rank.stream(case, spec), BATCH, num_workers=2)


def stateful_without_counts():
    loader = stateful("no counts", "{000..005}.tar")
    trainer(max_epochs=1).fit(model := Model(), DataLoader([{"x": 0}]), loader)
    rank.records["no counts validations"] = model.validations
    try:
        trainer().fit(model := Model(), loader)
    except ValueError as error:
        rank.records["no counts"] = [str(error), model.epochs]


if part == "machines":
    with_fabric("fabric", around(data.RandomSampler)("fabric"))
    with_fabric("ours in fabric", ours("ours in fabric"))
    fit("ours", ours, callbacks=saving("two"))
    fit("in a hook", ours, in_hook=True)
    fit("own sampler", own_sampler, in_hook=True)
    fit("random", around(data.RandomSampler))
    fit("random in a hook", around(data.RandomSampler), in_hook=True)
    fit("distributed", around(data.DistributedSampler))
    fit("chosen", around(lambda _: data.SubsetRandomSampler(range(40))))
    fit("elastic", around(elastic))
    fit("elastic alone", elastic_alone)
    fit("ratios", around(data.RandomSampler, lambda case: rank.labels(case, ratios=0.4)))
    fit("stream", stream)
    fit("our stream", lambda case: DataLoader(rank.stream(case), BATCH, num_workers=2))
    predict()
elif part == "alone":
    fit("same size", lambda case: ours(case, 2 * BATCH), checkpoint="two-step=5.ckpt")
    fit("smaller", ours, checkpoint="two-step=17.ckpt")
    fit("larger", lambda case: ours(case, 5 * BATCH), checkpoint="two-step=5.ckpt")
    fit("last batch", lambda case: ours(case, 2 * BATCH), checkpoint="two-step=12.ckpt")
    fit("epoch end", ours, checkpoint="two-epoch=0.ckpt")
    fit("estimated", lambda case: ours(case, 5 * BATCH), checkpoint="two-step=5.ckpt")
    fit("limited", stream, limit_train_batches=1)
    fit("reloaded", stream, in_hook=True, reload_dataloaders_every_n_epochs=1)
    fit("uncounted", uncounted, callbacks=saving("one"), max_epochs=3)
    for step in (30, 23):
        fit(f"uncounted {step}", uncounted, checkpoint=f"one-step={step}.ckpt", max_epochs=3)
    fit("stateful", stateful, callbacks=saving("stateful"))
    fit("stateful resumed", stateful, checkpoint="stateful-step=5.ckpt")
    stateful_without_counts()
    predict()
else:  # Lightning starts the second rank itself, which runs this again.
    NODES, spec = 1, "{000..005}.tar"
    rank.records["length"] = len(rank.stream("length"))
    loader = data.DataLoader(rank.stream("stream", spec), BATCH, num_workers=2)
    fit("stream", lambda _: loader, devices=2, strategy="ddp")
rank.save()
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
