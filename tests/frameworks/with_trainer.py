"""One rank of a job under the Hugging Face Trainer."""

import os
import sys

import torch
import transformers

import aiocache.transformers
from tests.frameworks.data import BATCH, Rank

rank, part = Rank(sys.argv[1]), sys.argv[2]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, x):
        self.seen += [x.tolist()] * self.training
        return {"loss": self.layer(x.float()[:, None]).mean(), "logits": x}


class Epochs(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, model, **kwargs):
        rank.records[args.output_dir].append(model.seen)
        model.seen = []


def train(case, dataset, kind=aiocache.transformers.Trainer, checkpoint=None, **options):
    usual = {
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 2,
        "dataloader_num_workers": 2,
        "save_strategy": "no",
        "ddp_backend": "gloo" if "RANK" in os.environ else None,
    }
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(case, **usual | quiet | options)
    rank.records[case] = []
    trainer = kind(Model(), arguments, train_dataset=dataset(case), callbacks=[Epochs()])
    trainer.train(checkpoint)
    return trainer


class Choosing(aiocache.transformers.Trainer, transformers.Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SubsetRandomSampler(range(40))


if part == "machines":
    saving = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 2}
    trainer = train("ours", rank.urls, **saving)
    rank.records["predicted"] = trainer.predict(rank.urls("predicted")).predictions[1].tolist()
    train("indexed", rank.indexed)
    train("chosen", rank.urls, Choosing)
    train("our stream", rank.stream, **saving)
    train("our stream resumed", rank.stream, checkpoint="our stream/checkpoint-8", **saving)
    train("stream for all", rank.stream, transformers.Trainer)
    train(
        "stream", rank.stream, transformers.Trainer, accelerator_config={"dispatch_batches": False}
    )
    torch.distributed.destroy_process_group()
else:
    for case, step in [("resumed", 8), ("at the end", 6)]:
        train(case, rank.urls, checkpoint=f"ours/checkpoint-{step}", gradient_accumulation_steps=4)

    def uncounted(case):
        return rank.stream(case, "{000..005}.tar")

    train("uncounted", uncounted, max_steps=60, save_strategy="steps", save_steps=30)
    train("uncounted resumed", uncounted, max_steps=60, checkpoint="uncounted/checkpoint-30")
    try:
        train("refused", rank.urls, checkpoint="ours/checkpoint-8")
    except ValueError as error:
        rank.records["refused"] = str(error)
rank.save()
