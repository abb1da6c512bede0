"""Notebooks whose last cell runs out of a 15 GiB GPU, each with the finding that should come first.

They retell situations that are often reported, in our own code. `# %%` starts a cell.
"""

from tests.workflows.driver import Failure

PRELUDE = """
import random, torch, lightning as L
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import (
    AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification, BertConfig, GPT2Config, LlamaConfig, ResNetConfig,
    Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, Trainer, TrainingArguments, ViTConfig,
)
from peft import LoraConfig, get_peft_model
QUIET = dict(
    max_steps=2, report_to=[], save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False
)
SILENT = dict(
    logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
)
def build(auto, config, **options):
    with torch.device("cuda"):
        return auto.from_config(config, **options)
def rows(count, length, label=None):
    ids = torch.ones(length, dtype=torch.long)
    return [dict(input_ids=ids, labels=ids if label is None else label)] * count
def steps(model, count):  # the simulator reads back zeros, so no sequence ever ends
    turns = iter(range(10**9))
    model._has_unfinished_sequences = lambda *_, **__: next(turns) % (count + 1) < count
"""

LORA_7B = """
model = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16)
model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
# %%
"""
CONVOLUTIONS = """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*[
            nn.Sequential(nn.Conv2d(32 if i else 3, 32, 3, padding=1), nn.ReLU()) for i in range(12)
        ])
    def training_step(self, batch, index):
        return self.net(batch.float()).mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
images = [torch.zeros(3, 224, 224, dtype=torch.uint8)] * 768
# %%
"""

THROUGH_A_STACK = {
    "Trainer, arguments already built": Failure(
        "batch-too-large",
        """
batch_size = 32
args = TrainingArguments("out", per_device_train_batch_size=batch_size, fp16=True, **QUIET)
model = build(AutoModelForCausalLM, GPT2Config())
trainer = Trainer(model=model, args=args, train_dataset=rows(256, 512))
# %%
trainer.train()
""",
    ),
    "Trainer, built over three cells": Failure(
        "batch-too-large",
        """
model = build(AutoModelForSequenceClassification, BertConfig())
args = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=128,
    gradient_accumulation_steps=2,
    **QUIET,
)
# %%
trainer = Trainer(model=model, args=args, train_dataset=rows(1024, 512, label=1))
# %%
trainer.train()
""",
    ),
    "Trainer, all in one cell, with the default batch": Failure(
        "batch-too-large",
        """
model = build(AutoModelForCausalLM, GPT2Config(n_layer=24, n_embd=1024, n_head=16))
trainer = Trainer(model, TrainingArguments("out", **QUIET), train_dataset=rows(64, 1024))
trainer.train()
""",
    ),
    "Trainer, in a function": Failure(
        "batch-too-large",
        """
def fine_tune(size):
    model = build(AutoModelForSeq2SeqLM, T5Config(decoder_start_token_id=0))
    args = Seq2SeqTrainingArguments("out", per_device_train_batch_size=size, **QUIET)
    Seq2SeqTrainer(model, args, train_dataset=rows(512, 512)).train()
# %%
fine_tune(64)
""",
    ),
    "Trainer, a vision transformer": Failure(
        "batch-too-large",
        """
model = build(AutoModelForImageClassification, ViTConfig())
data = [dict(pixel_values=torch.zeros(3, 224, 224), labels=0)] * 1024
# %%
args = TrainingArguments("out", per_device_train_batch_size=256, **QUIET)
Trainer(model, args, train_dataset=data).train()
""",
    ),
    "Trainer, evaluation gathers logits": Failure(
        "logits-gathered",
        """
model = build(AutoModelForCausalLM, GPT2Config(n_layer=1, n_embd=64, n_head=2))
args = TrainingArguments("out", per_device_eval_batch_size=4, **QUIET)
trainer = Trainer(
    model=model, args=args, eval_dataset=rows(200, 512), compute_metrics=lambda p: {"n": 1}
)
trainer.accelerator.pad_across_processes = lambda t, **_: t  # the simulator reads back zeros
# %%
trainer.evaluate()
""",
    ),
    "Trainer, the evaluation's batch": Failure(
        "batch-too-large",
        """
model = build(AutoModelForCausalLM, GPT2Config())
args = TrainingArguments("out", per_device_eval_batch_size=128, **QUIET)
trainer = Trainer(model=model, args=args, eval_dataset=rows(256, 512))
# %%
trainer.evaluate()
""",
    ),
    "Trainer, a full fine-tune of 7B": Failure(
        "model-too-large",
        """
model = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16)
# %%
args = TrainingArguments("out", per_device_train_batch_size=1, **QUIET)
Trainer(model=model, args=args, train_dataset=rows(8, 512)).train()
""",
    ),
    "Trainer, Adam's state for 1.1B": Failure(
        "model-too-large",
        """
config = LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
)
model = build(AutoModelForCausalLM, config)
args = TrainingArguments("out", per_device_train_batch_size=1, **QUIET)
trainer = Trainer(model=model, args=args, train_dataset=rows(8, 256))
# %%
trainer.train()
""",
    ),
    "Trainer, one long batch": Failure(
        "long-batch",
        """
model = build(AutoModelForSequenceClassification, BertConfig(max_position_embeddings=2048))
data = rows(16 * 6, 64, label=0) + rows(16, 2048, label=0)
class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(data)
# %%
args = TrainingArguments("out", per_device_train_batch_size=16, **{**QUIET, "max_steps": -1})
args.num_train_epochs = 1
InOrder(model, args, train_dataset=data).train()
""",
    ),
    "PEFT, Trainer at batch 1": Failure(
        "activations-too-large",
        LORA_7B
        + """
args = TrainingArguments("out", per_device_train_batch_size=1, **QUIET)
Trainer(model=model, args=args, train_dataset=rows(8, 512)).train()
""",
    ),
    "PEFT, a plain loop": Failure(
        "activations-too-large",
        LORA_7B
        + """
optimizer = torch.optim.AdamW(model.parameters())
model.train()
for step in range(2):
    ids = torch.ones(1, 768, dtype=torch.long, device="cuda")
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step(); optimizer.zero_grad()
""",
    ),
    "PEFT, already checkpointed": Failure(
        "batch-too-large",
        LORA_7B
        + """
args = TrainingArguments("out", per_device_train_batch_size=8, gradient_checkpointing=True, **QUIET)
Trainer(model=model, args=args, train_dataset=rows(64, 512)).train()
""",
    ),
    "Lightning, a loader in the call": Failure(
        "batch-too-large",
        CONVOLUTIONS
        + """
L.Trainer(max_steps=2, **SILENT).fit(Task(), DataLoader(images, batch_size=256))
""",
    ),
    "Lightning, a data module": Failure(
        "batch-too-large",
        CONVOLUTIONS
        + """
class Data(L.LightningDataModule):
    def __init__(self, batch_size=32):
        super().__init__()
        self.batch_size = batch_size
    def train_dataloader(self):
        return DataLoader(images, batch_size=self.batch_size)
data, task = Data(batch_size=384), Task()
# %%
trainer = L.Trainer(max_steps=1, precision="16-mixed", **SILENT)
trainer.fit(task, data)
""",
    ),
    "Lightning, around a transformer": Failure(
        "batch-too-large",
        """
class Tuner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = build(AutoModelForSequenceClassification, BertConfig())
    def training_step(self, batch, index):
        return self.model(**batch).loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
BATCH_SIZE = 96
# %%
loader = DataLoader(rows(512, 384, label=0), batch_size=BATCH_SIZE)
tuner, trainer = Tuner(), L.Trainer(max_steps=2, **SILENT)
# %%
trainer.fit(tuner, loader)
""",
    ),
    "Lightning, outputs kept for the epoch's end": Failure(
        "graphs-kept",
        """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.probe = nn.Linear(64, 2), nn.Sequential(nn.Linear(64, 2**16), nn.GELU())
        self.scores = []
    def training_step(self, batch, index):
        self.scores.append(self.probe(batch).mean())
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters())
# %%
task = Task()
loader = DataLoader(torch.zeros(40 * 2048, 64), batch_size=2048)
L.Trainer(max_epochs=1, **SILENT).fit(task, loader)
""",
    ),
    "Lightning, the optimizer's step": Failure(
        "optimizer-step",
        """
class Wide(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*[nn.Linear(8192, 8192, device="cuda") for _ in range(13)])
    def training_step(self, batch, index):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)
    def cpu(self):  # Lightning's teardown would take 13 GiB of this machine's RAM
        return self
L.pytorch.strategies.strategy._optimizers_to_device = lambda *_: None
# %%
L.Trainer(max_steps=2, **SILENT).fit(Wide(), DataLoader(torch.zeros(8, 8192), batch_size=2))
""",
    ),
}

PLAIN = {
    "a 7B model built in float32": Failure(
        "model-too-large",
        """
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(LlamaConfig())
""",
    ),
    "generate, many prompts at once": Failure(
        "kv-cache",
        """
config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, pad_token_id=0)
model = build(AutoModelForCausalLM, config, dtype=torch.float16).eval()
steps(model, 4)
inputs = dict(input_ids=torch.ones(256, 1024, dtype=torch.long, device="cuda"))
# %%
out = model.generate(**inputs, max_new_tokens=4)
""",
    ),
    "models in cycles": Failure(
        "garbage-in-cycles",
        """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(32768, 32768, device="cuda")
        self.register_forward_hook(lambda module, inputs, output: self.body)
# %%
for trial in range(8):
    net = Net()
""",
    ),
    "slices that keep their base": Failure(
        "views-kept",
        """
encoder = nn.Embedding(1000, 4096, device="cuda")
features = []
# %%
with torch.no_grad():
    for _ in range(80):
        hidden = encoder(torch.ones(32, 512, dtype=torch.long, device="cuda"))
        features.append(hidden[:, 0])
""",
    ),
    "a running sum in a function": Failure(
        "graphs-kept",
        """
model = build(AutoModelForSequenceClassification, BertConfig())
def validate(batches):
    total = 0.0
    for batch in batches:
        out = model(**{name: value.cuda() for name, value in batch.items()})
        total += out.loss * len(batch["labels"])
    return total
# %%
validate(DataLoader(rows(160, 256, label=0), batch_size=8))
""",
    ),
    "losses in a list from an earlier cell": Failure(
        "graphs-kept",
        """
model = nn.Sequential(*[nn.Linear(4096, 4096, device="cuda") for _ in range(8)])
x, losses = torch.ones(8192, 4096, device="cuda"), []
# %%
for step in range(30):
    loss = model(x).mean()
    losses.append(loss)
""",
    ),
    "batches of varying length": Failure(
        "long-batch",
        """
model = build(AutoModelForCausalLM, GPT2Config()).train()
optimizer = torch.optim.AdamW(model.parameters())
# %%
random.seed(0)
for step in range(20):
    ids = torch.randint(0, 50000, (16, random.randint(64, 600))).cuda()
    with torch.autocast("cuda", torch.float16): loss = model(input_ids=ids, labels=ids).loss
    loss.backward(); optimizer.step(); optimizer.zero_grad()
""",
    ),
    "ResNet-50, far too large a batch": Failure(
        "batch-too-large",
        """
model = build(AutoModelForImageClassification, ResNetConfig()).train()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
# %%
for step in range(2):
    x = torch.randn(1024, 3, 224, 224, device="cuda")
    y = torch.zeros(1024, dtype=torch.long, device="cuda")
    loss = nn.functional.cross_entropy(model(x).logits, y)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
""",
    ),
    "a network of one's own, with functional pooling": Failure(
        "batch-too-large",
        """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 128, 3, padding=1)
        self.conv3, self.head = nn.Conv2d(128, 256, 3, padding=1), nn.Linear(256 * 32 * 32, 10)
    def forward(self, x):
        for conv in (self.conv1, self.conv2, self.conv3):
            x = nn.functional.max_pool2d(conv(x).relu(), 2)
        return self.head(x.flatten(1))
config = {"lr": 1e-3, "batch_size": 600}
# %%
data = [(torch.zeros(3, 256, 256, dtype=torch.uint8), 0)] * 1200
loader = DataLoader(data, batch_size=config["batch_size"])
# %%
net = Net().cuda(); optimizer = torch.optim.Adam(net.parameters(), config["lr"])
for x, y in loader:
    loss = nn.functional.cross_entropy(net(x.cuda().float()), y.cuda())
    loss.backward(); optimizer.step(); optimizer.zero_grad()
""",
    ),
    "the last try's outputs are still there": Failure(
        "batch-too-large",
        """
model = build(AutoModelForCausalLM, GPT2Config()).train()
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(rows(56, 512), batch_size=14)
# %%
for batch in loader:
    outputs = model(**{name: value.cuda() for name, value in batch.items()})
    outputs.loss.backward(); optimizer.step(); optimizer.zero_grad()
""",
    ),
    "all texts embedded at once": Failure(
        "whole-data-set",
        """
model = build(AutoModel, BertConfig()).eval()
texts = dict(input_ids=torch.ones(3000, 256, dtype=torch.long, device="cuda"))
# %%
with torch.no_grad():
    outputs = model(**texts)
embeddings = outputs.last_hidden_state[:, 0]
""",
    ),
    "full-batch training": Failure(
        "whole-data-set",
        """
model = nn.Sequential(
    nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 1)
).cuda()
optimizer = torch.optim.Adam(model.parameters())
X, y = torch.ones(10**6, 64, device="cuda"), torch.ones(10**6, 1, device="cuda")
# %%
for epoch in range(2):
    loss = nn.functional.mse_loss(model(X), y)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
""",
    ),
    "one very large image": Failure(
        "activations-too-large",
        """
model = nn.Sequential(*[
    layer for i in range(12) for layer in (nn.Conv2d(64 if i else 3, 64, 3, padding=1), nn.ReLU())
]).cuda()
optimizer = torch.optim.Adam(model.parameters())
# %%
image = torch.rand(1, 3, 2304, 2304, device="cuda")
loss = model(image).mean()
loss.backward(); optimizer.step()
""",
    ),
    "an earlier model is still loaded": Failure(
        "earlier-models",
        """
teacher = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16)
# %%
student = build(AutoModelForCausalLM, LlamaConfig(num_hidden_layers=16), dtype=torch.float16)
""",
    ),
}
