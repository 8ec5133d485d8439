"""Trains with a framework that asks for Gloo, and knows nothing of convoke. Each rank writes a report as
JSON.

torchrun --nproc-per-node 2 frameworks.py FOLDER trainer MODEL
python frameworks.py FOLDER lightning
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def report(folder, losses, model):
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    facts = {
        "losses": losses,
        "weights": sum(float(parameter.detach().double().abs().sum()) for parameter in model.parameters()),
        "backend": dist.get_backend(),
        "threads": [name for name in ("gloo", "convoke") if any(name in thread for thread in threads)],
    }
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(facts))


def trainer(folder, model_folder):
    import transformers

    rows = [torch.arange(1000 + row, 1012 + row) for row in range(16)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    terms = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=0.05,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    run = transformers.Trainer(model, terms, train_dataset=data, eval_dataset=data[:4])
    run.train()
    losses = [entry["loss"] for entry in run.state.log_history if "loss" in entry]
    report(folder, [*losses, run.evaluate()["eval_loss"]], model)


def lightning(folder):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
            self.losses = []

        def training_step(self, batch):
            loss = (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def on_train_epoch_end(self):
            self.losses.append(float(self.trainer.callback_metrics["loss"]))

        def on_train_end(self):
            report(folder, self.losses, self)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    lightning.seed_everything(1)
    data = torch.utils.data.DataLoader(torch.randn(128, 8), batch_size=16, shuffle=True)
    terms = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder}
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=5, **terms).fit(
        Regression(), data
    )


if __name__ == "__main__":
    {"trainer": trainer, "lightning": lightning}[sys.argv[2]](sys.argv[1], *sys.argv[3:])
