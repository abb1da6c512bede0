"""More GPU failures through Trainer, PEFT and Lightning, written after the rules."""

# ruff: noqa: E501
from tests.workflows.driver import Failure

LATER = {
    "Trainer, Seq2Seq evaluation with generate": Failure(
        "batch-too-large",
        """
model = build(AutoModelForSeq2SeqLM, T5Config(decoder_start_token_id=0))
args = Seq2SeqTrainingArguments("out", per_device_train_batch_size=4, per_device_eval_batch_size=256, **QUIET)
trainer = Seq2SeqTrainer(model, args, train_dataset=rows(16, 128), eval_dataset=rows(512, 512))
# %%
trainer.train()
metrics = trainer.evaluate()
""",
    ),
    "Trainer, evaluation in the middle of training": Failure(
        "batch-too-large",
        """
model = build(AutoModelForCausalLM, GPT2Config())
args = TrainingArguments("out", per_device_train_batch_size=2, per_device_eval_batch_size=96, eval_strategy="steps", eval_steps=1, **QUIET)
trainer = Trainer(model, args, train_dataset=rows(16, 512), eval_dataset=rows(192, 512))
# %%
trainer.train()
""",
    ),
    "Trainer, a custom loss with two passes": Failure(
        "batch-too-large",
        """
class RDrop(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        a, b = model(**inputs), model(**inputs)
        return a.loss + b.loss + (a.logits - b.logits).pow(2).mean()
model = build(AutoModelForSequenceClassification, BertConfig())
# %%
args = TrainingArguments("out", per_device_train_batch_size=64, **QUIET)
RDrop(model, args, train_dataset=rows(256, 512, 0)).train()
""",
    ),
    "Trainer, settings from a dataclass": Failure(
        "batch-too-large",
        """
from dataclasses import dataclass
@dataclass
class Config:
    lr: float = 1e-4
    batch_size: int = 48
cfg = Config()
# %%
model = build(AutoModelForCausalLM, GPT2Config())
args = TrainingArguments("out", per_device_train_batch_size=cfg.batch_size, learning_rate=cfg.lr, **QUIET)
trainer = Trainer(model, args, train_dataset=rows(256, 512))
# %%
trainer.train()
""",
    ),
    "Trainer, model_init": Failure(
        "batch-too-large",
        """
def model_init():
    return build(AutoModelForSequenceClassification, BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096))
trainer = Trainer(model_init=model_init, args=TrainingArguments("out", per_device_train_batch_size=32, **QUIET), train_dataset=rows(128, 512, 0))
# %%
trainer.train()
""",
    ),
    "PEFT, a second base model after training": Failure(
        "earlier-models",
        """
model = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16)
model = get_peft_model(model, LoraConfig(r=8))
trainer = Trainer(model, TrainingArguments("out", per_device_train_batch_size=1, **QUIET), train_dataset=rows(4, 32))
trainer.train()
# %%
base = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16)
""",
    ),
    "PEFT, the loading cell is run twice": Failure(
        "earlier-models",
        """
model = get_peft_model(build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16), LoraConfig(r=8))
# %%
model = get_peft_model(build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16), LoraConfig(r=16))
""",
    ),
    "Lightning, predict keeps outputs": Failure(
        "batch-too-large",
        """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.m = AutoModel.from_config(BertConfig())
    def predict_step(self, batch, index):
        return self.m(batch).pooler_output
loader = DataLoader(torch.ones(4096, 512, dtype=torch.long), batch_size=2048)
# %%
out = L.Trainer(**SILENT).predict(Task(), loader)
""",
    ),
    "Lightning, hyperparameters hold the batch": Failure(
        "batch-too-large",
        """
class Task(L.LightningModule):
    def __init__(self, lr, batch_size):
        super().__init__()
        self.save_hyperparameters()
        self.m = AutoModelForImageClassification.from_config(ResNetConfig())
    def training_step(self, batch, index):
        return self.m(batch.float()).logits.mean()
    def train_dataloader(self):
        return DataLoader([torch.zeros(3, 224, 224, dtype=torch.uint8)] * 1024, batch_size=self.hparams.batch_size)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)
# %%
task = Task(1e-3, 400)
L.Trainer(max_steps=1, **SILENT).fit(task)
""",
    ),
    "Trainer, arguments over several lines": Failure(
        "batch-too-large",
        """
from transformers import ViTConfig
model = build(AutoModelForImageClassification, ViTConfig())
data = [{"pixel_values": torch.zeros(3, 224, 224), "labels": 0}] * 512
# %%
training_args = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=256,
    remove_unused_columns=False,
    **QUIET,
)
trainer = Trainer(model=model, args=training_args, train_dataset=data)
trainer.train()
""",
    ),
    "Trainer, a function that trains": Failure(
        "batch-too-large",
        """
def fine_tune(config, batch_size=64, epochs=1):
    model = build(AutoModelForSequenceClassification, config)
    args = TrainingArguments("out", per_device_train_batch_size=batch_size, **QUIET)
    trainer = Trainer(model, args, train_dataset=rows(256, 512, 0))
    trainer.train()
    return trainer
# %%
trainer = fine_tune(BertConfig())
""",
    ),
    "Trainer, masked language modelling": Failure(
        "batch-too-large",
        """
from transformers import AutoModelForMaskedLM
BATCH = 64
model = build(AutoModelForMaskedLM, BertConfig())
args = TrainingArguments("out", per_device_train_batch_size=BATCH, per_device_eval_batch_size=BATCH, fp16=True, **QUIET)
# %%
trainer = Trainer(model, args, train_dataset=rows(256, 512))
trainer.train()
""",
    ),
    "PEFT, a plain loop on long inputs": Failure(
        "batch-too-large",
        """
model = get_peft_model(build(AutoModelForCausalLM, LlamaConfig(num_hidden_layers=16), dtype=torch.float16), LoraConfig(r=8, task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(rows(16, 1024), batch_size=8)
# %%
model.train()
for batch in loader:
    batch = {k: v.to("cuda") for k, v in batch.items()}
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    ),
    "Lightning, a test step with large logits": Failure(
        "batch-too-large",
        """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.m = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1))
        self.outputs = []
    def test_step(self, batch, index):
        logits = self.m(batch).logits
        self.outputs.append(logits.flatten(0, 1).max(-1).values)
        self.last = logits
loader = DataLoader(torch.ones(512, 512, dtype=torch.long), batch_size=256)
# %%
L.Trainer(**SILENT).test(Task(), loader)
""",
    ),
    "Lightning, two views": Failure(
        "batch-too-large",
        """
class SimCLR(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = AutoModel.from_config(ResNetConfig())
    def forward(self, x):
        return self.net(x.float()).pooler_output.flatten(1)
    def training_step(self, batch, index):
        a, b = batch
        return (self(a) @ self(b).T).logsumexp(1).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
# %%
loader = DataLoader([(torch.zeros(3, 224, 224, dtype=torch.uint8),) * 2] * 1024, batch_size=256)
L.Trainer(max_steps=2, **SILENT).fit(SimCLR(), loader)
""",
    ),
    "Lightning, an autoencoder": Failure(
        "batch-too-large",
        """
class Auto(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 128, 3, 2, 1), nn.ReLU())
        self.decoder = nn.Sequential(nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ReLU(), nn.Conv2d(64, 3, 3, padding=1))
    def training_step(self, x, index):
        x = x.float()
        return nn.functional.mse_loss(self.decoder(self.encoder(x)), x)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = DataLoader([torch.zeros(3, 512, 512, dtype=torch.uint8)] * 256, batch_size=128)
# %%
trainer = L.Trainer(max_steps=2, **SILENT)
trainer.fit(Auto(), loader)
""",
    ),
}
