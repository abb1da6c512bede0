"""More failures, written after the rules to see how those fare on new cases."""

# ruff: noqa: E501
from tests.workflows.driver import Failure

LATER = {
    "Trainer, arguments from a dictionary": Failure(
        "batch-too-large",
        """
settings = {"per_device_train_batch_size": 64, "learning_rate": 2e-5}
model = build(AutoModelForSequenceClassification, BertConfig())
# %%
trainer = Trainer(model, TrainingArguments("out", **settings, **QUIET), train_dataset=rows(256, 512, 0))
trainer.train()
""",
    ),
    "Trainer, under a magic": Failure(
        "batch-too-large",
        """
model = build(AutoModelForCausalLM, GPT2Config())
# %%
%%time
args = TrainingArguments("out", per_device_train_batch_size=24, **QUIET)
trainer = Trainer(model, args, train_dataset=rows(96, 512))
trainer.train()
""",
    ),
    "Trainer, loading and LoRA in the failing cell": Failure(
        "activations-too-large",
        """
model = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16)
model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
args = TrainingArguments("out", per_device_train_batch_size=4, **QUIET)
trainer = Trainer(model, args, train_dataset=rows(16, 1024))
trainer.train()
""",
    ),
    "Trainer, a full fine-tune with the trainer built earlier": Failure(
        "model-too-large",
        """
model = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16)
trainer = Trainer(model, TrainingArguments("out", **QUIET), train_dataset=rows(16, 512))
# %%
trainer.train()
""",
    ),
    "Trainer, predicting": Failure(
        "logits-gathered",
        """
model = build(AutoModelForCausalLM, GPT2Config(n_layer=1, n_embd=64, n_head=2))
trainer = Trainer(model, TrainingArguments("out", **QUIET))
trainer.accelerator.pad_across_processes = lambda t, **_: t
# %%
predictions = trainer.predict(rows(400, 256))
""",
    ),
    "Lightning, validation": Failure(
        "batch-too-large",
        """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, 256, 3, padding=1))
    def validation_step(self, batch, index):
        return self.net(batch.float()).mean()
images = [torch.zeros(3, 224, 224, dtype=torch.uint8)] * 512
loader = DataLoader(images, 256)
# %%
L.Trainer(**SILENT).validate(Task(), loader, verbose=False)
""",
    ),
    "Lightning, the loader is a method": Failure(
        "batch-too-large",
        """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 512)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6)
    def training_step(self, batch, index):
        return self.encoder(self.embed(batch)).mean()
    def train_dataloader(self):
        return DataLoader(torch.ones(1024, 512, dtype=torch.long), batch_size=256)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
# %%
task = Task()
# %%
trainer = L.Trainer(max_steps=1, **SILENT)
trainer.fit(task)
""",
    ),
    "Lightning, one large image": Failure(
        "activations-too-large",
        """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*[nn.Sequential(nn.Conv2d(64 if i else 3, 64, 3, padding=1), nn.ReLU()) for i in range(12)])
    def training_step(self, batch, index):
        return self.net(batch).mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
# %%
L.Trainer(max_steps=2, **SILENT).fit(Task(), DataLoader([torch.zeros(3, 2304, 2304)] * 2))
""",
    ),
    "a U-Net, trained by a function": Failure(
        "batch-too-large",
        """
def block(a, b):
    return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True), nn.Conv2d(b, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True))
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.d1, self.d2, self.d3 = block(3, 64), block(64, 128), block(128, 256)
        self.pool = nn.MaxPool2d(2)
        self.up2, self.u2 = nn.ConvTranspose2d(256, 128, 2, 2), block(256, 128)
        self.up1, self.u1 = nn.ConvTranspose2d(128, 64, 2, 2), block(128, 64)
        self.out = nn.Conv2d(64, 1, 1)
    def forward(self, x):
        a = self.d1(x); b = self.d2(self.pool(a)); c = self.d3(self.pool(b))
        b = self.u2(torch.cat([self.up2(c), b], 1))
        return self.out(self.u1(torch.cat([self.up1(b), a], 1)))
def train(model, loader, optimizer):
    for x in loader:
        optimizer.zero_grad()
        model(x.cuda().float()).mean().backward()
        optimizer.step()
# %%
model = UNet().cuda(); optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader([torch.zeros(3, 512, 512, dtype=torch.uint8)] * 64, batch_size=32, shuffle=True)
# %%
train(model, loader, optimizer)
""",
    ),
    "a small GPT of one's own": Failure(
        "batch-too-large",
        """
batch_size, block_size = 64, 512
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.proj = nn.LayerNorm(384), nn.Linear(384, 1152), nn.Linear(384, 384)
        self.mlp = nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))
    def forward(self, x):
        q, k, v = (t.view(len(x), -1, 6, 64).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.proj(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)
model = nn.Sequential(nn.Embedding(30000, 384), *[Block() for _ in range(12)], nn.Linear(384, 30000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
def get_batch():
    return torch.randint(30000, (batch_size, block_size)).cuda()
# %%
for step in range(2):
    x = get_batch()
    logits = model(x)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), x.flatten())
    optimizer.zero_grad(); loss.backward(); optimizer.step()
""",
    ),
    "embeddings kept from a frozen encoder": Failure(
        "results-kept",
        """
model = nn.Embedding(100, 1024, device="cuda"); scratch = torch.empty(int(13.5 * 2**30), dtype=torch.uint8, device="cuda")
# %%
outputs = []
with torch.no_grad():
    for batch in DataLoader(torch.ones(768, 512, dtype=torch.long), batch_size=16):
        outputs.append(model(batch.cuda()) * scratch[0])
""",
    ),
    "evaluation without no_grad": Failure(
        "inference-with-grad",
        """
model = build(AutoModelForSequenceClassification, BertConfig()).eval()
# %%
correct = 0
for batch in DataLoader(rows(256, 512, 0), batch_size=128):
    logits = model(input_ids=batch["input_ids"].cuda()).logits
    correct += (logits.argmax(-1).cpu() == batch["labels"]).sum().item()
""",
    ),
    "generate with beams for one prompt": Failure(
        "kv-cache",
        """
model = build(AutoModelForCausalLM, LlamaConfig(pad_token_id=0), dtype=torch.float16).eval()
steps(model, 3)
ids = torch.ones(1, 1500, dtype=torch.long, device="cuda")
# %%
out = model.generate(ids, num_beams=4, max_new_tokens=3)
""",
    ),
    "a sweep that keeps its models": Failure(
        "results-kept",
        """
ballast = torch.empty(int(13 * 2**30), dtype=torch.uint8, device="cuda")
# %%
models = {}
for seed in range(10):
    model = nn.Linear(8192, 8192, device="cuda")
    model(torch.ones(8, 8192, device="cuda") * ballast[0])
    models[seed] = model
""",
    ),
    "a loop that slices its own batches": Failure(
        "batch-too-large",
        """
model = build(AutoModel, BertConfig()).eval()
ids = torch.ones(4000, 512, dtype=torch.long)
# %%
vectors = []
with torch.no_grad():
    for i in range(0, len(ids), 2000):
        vectors.append(model(ids[i : i + 2000].cuda()).pooler_output.cpu())
""",
    ),
    "distillation with a teacher that saves a graph": Failure(
        "batch-too-large",
        """
teacher, student = build(AutoModel, BertConfig()).eval(), build(AutoModel, BertConfig(num_hidden_layers=6))
optimizer = torch.optim.AdamW(student.parameters())
loader = DataLoader(torch.ones(256, 512, dtype=torch.long), batch_size=64)
# %%
for ids in loader:
    target = teacher(ids.cuda()).last_hidden_state
    loss = (student(ids.cuda()).last_hidden_state - target).pow(2).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
""",
    ),
    "a long prompt scored by 7B": Failure(
        "inference-with-grad",
        """
model = build(AutoModelForCausalLM, LlamaConfig(), dtype=torch.float16).eval()
ids = torch.ones(1, 1024, dtype=torch.long, device="cuda")
# %%
loss = model(ids, labels=ids).loss
""",
    ),
    "Trainer, each fold's trainer is kept": Failure(
        "results-kept",
        """
trainers = []
for fold in range(10):
    model = build(AutoModelForSequenceClassification, BertConfig())
    trainer = Trainer(model=model, args=TrainingArguments("out", per_device_train_batch_size=16, **QUIET), train_dataset=rows(32, 512, label=1))
    trainer.train()
    trainers.append(trainer)
""",
    ),
    "Trainer, settings in a class": Failure(
        "batch-too-large",
        """
class CFG:
    train_bs = 96
    max_len = 512
# %%
model = build(AutoModelForSequenceClassification, BertConfig())
args = TrainingArguments("out", per_device_train_batch_size=CFG.train_bs, **QUIET)
trainer = Trainer(model=model, args=args, train_dataset=rows(1024, CFG.max_len, label=1))
trainer.train()
""",
    ),
    "Accelerate, settings in a dictionary": Failure(
        "batch-too-large",
        """
from accelerate import Accelerator
config = {"lr": 2e-5, "bs": 64}
# %%
acc = Accelerator()
model = build(AutoModelForCausalLM, GPT2Config())
opt = torch.optim.AdamW(model.parameters(), lr=config["lr"])
dl = DataLoader(rows(128, 512), batch_size=config["bs"])
model, opt, dl = acc.prepare(model, opt, dl)
for batch in dl:
    acc.backward(model(**batch).loss); opt.step(); opt.zero_grad()
""",
    ),
    "the nearest of all embeddings": Failure(
        "costly-call",
        """
emb = torch.randn(90_000, 384, device="cuda")
# %%
best = (emb @ emb.T).topk(5, dim=1).indices
""",
    ),
    "the nearest centroid, with its distance": Failure(
        "costly-call",
        """
c, points = torch.randn(20_000, 64, device="cuda"), torch.randn(250_000, 64, device="cuda")
# %%
distance, nearest = torch.cdist(points, c).min(dim=1)
""",
    ),
    "Lightning, slices kept in records": Failure(
        "views-kept",
        """
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.m = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1))
        self.val_outputs = []
    def validation_step(self, b, i):
        logits = self.m(b).logits
        self.val_outputs.append({"pred": logits[:, -1], "i": i})
# %%
loader = DataLoader(torch.ones(256, 512, dtype=torch.long), batch_size=8)
L.Trainer(accelerator="gpu", devices=1, **SILENT).validate(Task(), loader, verbose=False)
""",
    ),
    "losses kept with their steps": Failure(
        "graphs-kept",
        """
model, log = build(AutoModel, BertConfig()), []
optimizer = torch.optim.SGD(model.parameters())
# %%
for step in range(40):
    loss = model(torch.ones(16, 256, dtype=torch.long, device="cuda")).pooler_output.mean()
    log.append((step, loss))
""",
    ),
    "models kept with their scores": Failure(
        "results-kept",
        """
ballast = torch.empty(25 << 29, dtype=torch.uint8, device="cuda")
results = {}
# %%
for seed in range(7):
    model = build(AutoModel, BertConfig())
    results[seed] = {"model": model, "score": ballast[0].item()}
""",
    ),
    "the nearest centroid, by broadcasting": Failure(
        "costly-call",
        """
x = torch.ones(20_000, 128, device="cuda")
c = torch.ones(4000, 128, device="cuda")
# %%
assign = ((x.unsqueeze(1) - c.unsqueeze(0)) ** 2).sum(-1).argmin(1)
""",
    ),
}
