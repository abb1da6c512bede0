"""More GPU failures in loops and comprehensions, written after the rules."""

# ruff: noqa: E501
from tests.workflows.driver import Failure

LATER = {
    "views returned into a comprehension": Failure(
        "views-kept",
        """
model = build(AutoModel, BertConfig(num_hidden_layers=1)).eval()
@torch.no_grad()
def embed(ids):
    return model(ids.cuda()).last_hidden_state[:, 0]
loader = DataLoader(torch.ones(12000, 512, dtype=torch.long), batch_size=64)
# %%
vectors = torch.cat([embed(ids) for ids in loader])
""",
    ),
    "the whole data set moved to the GPU": Failure(
        "whole-data-set",
        """
images = torch.zeros(1, 3, 224, 224).expand(30000, -1, -1, -1)
model = nn.Conv2d(3, 8, 3).cuda()
optimizer = torch.optim.SGD(model.parameters())
# %%
X = images.to("cuda")
for i in range(0, 256, 64):
    model(X[i : i + 64]).mean().backward(); optimizer.step()
""",
    ),
    "a contrastive step with two views": Failure(
        "batch-too-large",
        """
encoder = build(AutoModel, ResNetConfig())
optimizer = torch.optim.SGD(encoder.parameters())
loader = DataLoader([(torch.zeros(3, 224, 224, dtype=torch.uint8),) * 2] * 512, batch_size=256)
# %%
for a, b in loader:
    za = encoder(a.cuda().float()).pooler_output.flatten(1)
    zb = encoder(b.cuda().float()).pooler_output.flatten(1)
    loss = (za @ zb.T).logsumexp(1).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
""",
    ),
    "validation after training in one loop": Failure(
        "graphs-kept",
        """
model = build(AutoModelForSequenceClassification, BertConfig())
optimizer = torch.optim.AdamW(model.parameters())
train, valid = (DataLoader(rows(n, 256, 0), batch_size=16) for n in (32, 320))
# %%
for epoch in range(1):
    model.train()
    for batch in train:
        model(**{k: v.cuda() for k, v in batch.items()}).loss.backward()
        optimizer.step(); optimizer.zero_grad()
    model.eval()
    predictions = []
    for batch in valid:
        predictions.extend(model(batch["input_ids"].cuda()).logits)
""",
    ),
    "outputs joined with cat in a loop": Failure(
        "inference-with-grad",
        """
model = build(AutoModel, BertConfig()).eval()
loader = DataLoader(torch.ones(640, 256, dtype=torch.long), batch_size=16)
# %%
features = torch.empty(0, 768, device="cuda")
for ids in loader:
    features = torch.cat([features, model(ids.cuda()).pooler_output])
""",
    ),
    "a comprehension without no_grad": Failure(
        "inference-with-grad",
        """
model = build(AutoModel, BertConfig())
texts = torch.ones(400, 1, 512, dtype=torch.long)
# %%
vectors = [model(t.cuda()).last_hidden_state.mean(1) for t in texts]
""",
    ),
    "a moving average of the loss": Failure(
        "graphs-kept",
        """
model = build(AutoModelForSequenceClassification, BertConfig())
loader = DataLoader(rows(320, 256, 0), batch_size=16)
class Meter:
    def __init__(self):
        self.sum = self.count = 0
    def update(self, value, n):
        self.sum += value * n
        self.count += n
# %%
meter = Meter()
for batch in loader:
    loss = model(**{k: v.cuda() for k, v in batch.items()}).loss
    meter.update(loss, 16)
""",
    ),
    "checkpoints kept with deepcopy": Failure(
        "results-kept",
        """
import copy
ballast = torch.empty(12 << 30, dtype=torch.uint8, device="cuda")
model = build(AutoModel, BertConfig())
# %%
snapshots = []
for epoch in range(8):
    score = ballast[0].item()
    snapshots.append(copy.deepcopy(model.state_dict()))
""",
    ),
    "a 3D network on volumes": Failure(
        "batch-too-large",
        """
net = nn.Sequential(*[nn.Sequential(nn.Conv3d(32 if i else 1, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.ReLU()) for i in range(6)]).cuda()
optimizer = torch.optim.Adam(net.parameters())
import argparse
args = argparse.Namespace(bs=16, epochs=1)
# %%
loader = DataLoader([torch.zeros(1, 128, 128, 128)] * 32, batch_size=args.bs)
for x in loader:
    optimizer.zero_grad()
    net(x.cuda()).mean().backward()
    optimizer.step()
""",
    ),
    "a dictionary comprehension of features": Failure(
        "views-kept",
        """
model = build(AutoModel, BertConfig(num_hidden_layers=1)).eval()
docs = {f"d{i}": torch.ones(32, 512, dtype=torch.long) for i in range(400)}
# %%
with torch.no_grad():
    features = {name: model(ids.cuda()).last_hidden_state[:, 0] for name, ids in docs.items()}
""",
    ),
    "a triplet loss": Failure(
        "batch-too-large",
        """
net = build(AutoModel, BertConfig())
optimizer = torch.optim.AdamW(net.parameters())
loader = DataLoader([(torch.ones(256, dtype=torch.long),) * 3] * 256, batch_size=128)
# %%
for anchor, positive, negative in loader:
    optimizer.zero_grad()
    a = net(anchor.cuda()).pooler_output
    p = net(positive.cuda()).pooler_output
    n = net(negative.cuda()).pooler_output
    nn.functional.triplet_margin_loss(a, p, n).backward()
    optimizer.step()
""",
    ),
    "a Siamese module": Failure(
        "batch-too-large",
        """
class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = AutoModel.from_config(BertConfig()), nn.Linear(768, 1)
    def forward(self, left, right):
        u = self.encoder(left).pooler_output
        v = self.encoder(right).pooler_output
        return self.head((u - v).abs())
net = Siamese().cuda()
optimizer = torch.optim.AdamW(net.parameters())
# %%
loader = DataLoader([(torch.ones(256, dtype=torch.long),) * 2] * 256, batch_size=128)
for left, right in loader:
    optimizer.zero_grad()
    net(left.cuda(), right.cuda()).mean().backward()
    optimizer.step()
""",
    ),
    "the training set as one tensor": Failure(
        "whole-data-set",
        """
device = torch.device("cuda")
raw = torch.zeros(1, 1, 512, 512).expand(16000, -1, -1, -1)
labels = torch.zeros(16000)
net = nn.Sequential(nn.Conv2d(1, 4, 3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(0)).to(device)
# %%
X_train = raw.float().to(device)
y_train = labels.to(device)
loader = DataLoader(torch.utils.data.TensorDataset(X_train, y_train), batch_size=32)
for step, (x, y) in zip(range(3), loader):
    x, y = x.to(device), y.to(device)
    net(x).mean().backward()
""",
    ),
    "hidden states in a comprehension": Failure(
        "results-kept",
        """
ballast = torch.empty(51 << 28, dtype=torch.uint8, device="cuda")
model = build(AutoModel, BertConfig(num_hidden_layers=1)).eval()
loader = DataLoader(torch.ones(1400, 512, dtype=torch.long), batch_size=8)
# %%
with torch.no_grad():
    states = [model(ids.cuda() + ballast[0]).last_hidden_state for ids in loader]
""",
    ),
    "validation losses in a history": Failure(
        "graphs-kept",
        """
model = build(AutoModelForSequenceClassification, BertConfig())
optimizer = torch.optim.AdamW(model.parameters())
train, valid = (DataLoader(rows(n, 256, 0), batch_size=16) for n in (32, 320))
history = {"loss": []}
# %%
for batch in valid:
    loss = model(**{k: v.cuda() for k, v in batch.items()}).loss
    history["loss"].append(loss)
for batch in train:
    loss = model(**{k: v.cuda() for k, v in batch.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    ),
    "dropout samples for uncertainty": Failure(
        "inference-with-grad",
        """
model = build(AutoModelForSequenceClassification, BertConfig()).train()
ids = torch.ones(16, 256, dtype=torch.long, device="cuda")
# %%
samples = torch.stack([model(ids).logits.softmax(-1) for _ in range(30)])
""",
    ),
    "perplexity over one long text": Failure(
        "graphs-kept",
        """
model = build(AutoModelForCausalLM, LlamaConfig(num_hidden_layers=8, max_position_embeddings=8192), dtype=torch.float16).eval()
ids = torch.ones(1, 40960, dtype=torch.long)
# %%
nlls = []
for start in range(0, ids.shape[1], 2048):
    window = ids[:, start : start + 2048].cuda()
    nlls.append(model(window, labels=window).loss)
perplexity = torch.stack(nlls).mean().exp()
""",
    ),
    "a prediction buffer filled by rows": Failure(
        "inference-with-grad",
        """
model = build(AutoModel, BertConfig()).eval()
ids = torch.ones(512, 256, dtype=torch.long)
# %%
vectors = torch.zeros(len(ids), 768, device="cuda")
for i in range(0, len(ids), 16):
    vectors[i : i + 16] = model(ids[i : i + 16].cuda()).pooler_output
""",
    ),
    "a class that trains": Failure(
        "batch-too-large",
        """
class Learner:
    def __init__(self, model, data, batch_size):
        self.model, self.loader = model, DataLoader(data, batch_size=batch_size)
        self.optimizer = torch.optim.AdamW(model.parameters())
    def fit(self):
        for batch in self.loader:
            self.optimizer.zero_grad()
            self.model(**{k: v.cuda() for k, v in batch.items()}).loss.backward()
            self.optimizer.step()
model = build(AutoModelForSequenceClassification, BertConfig())
# %%
learner = Learner(model, rows(256, 512, 0), batch_size=128)
learner.fit()
""",
    ),
    "adversarial examples": Failure(
        "batch-too-large",
        """
model = build(AutoModelForImageClassification, ResNetConfig()).eval()
loader = DataLoader([torch.zeros(3, 224, 224)] * 512, batch_size=256)
# %%
for x in loader:
    x = x.cuda().requires_grad_()
    gradient, = torch.autograd.grad(model(x).logits.sum(), x)
    adversarial = (x + 0.01 * gradient.sign()).detach().cpu()
""",
    ),
    "all layers' hidden states": Failure(
        "batch-too-large",
        """
model = build(AutoModel, BertConfig()).eval()
loader = DataLoader(torch.ones(2048, 512, dtype=torch.long), batch_size=1024)
# %%
means = []
with torch.inference_mode():
    for ids in loader:
        states = model(ids.cuda(), output_hidden_states=True).hidden_states
        means.append(states[-2].mean(1).cpu())
""",
    ),
    "time first, cut from a corpus": Failure(
        "batch-too-large",
        """
class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30000, 512)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048), 6)
        self.head = nn.Linear(512, 30000)
    def forward(self, x): return self.head(self.encoder(self.embed(x)))
model = LM().cuda()
optimizer = torch.optim.Adam(model.parameters())
corpus = torch.randint(0, 30000, (600_000,))
# %%
batch_size, bptt = 512, 128
data = corpus[: len(corpus) // batch_size * batch_size].view(batch_size, -1).t().cuda()
for i in range(0, 3 * bptt, bptt):
    x, y = data[i : i + bptt], data[i + 1 : i + 1 + bptt]
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x).view(-1, 30000), y.reshape(-1))
    loss.backward()
    optimizer.step()
""",
    ),
    "time first, from a loader": Failure(
        "batch-too-large",
        """
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(20000, 256), nn.Linear(256, 20000)
        self.layer = nn.TransformerEncoderLayer(256, 4)
    def forward(self, x): return self.out(self.layer(self.embed(x)))
model = Tagger().cuda()
optimizer = torch.optim.Adam(model.parameters())
sentences = [torch.randint(0, 20000, (100,)) for _ in range(3000)]
# %%
loader = DataLoader(sentences, batch_size=1024, collate_fn=nn.utils.rnn.pad_sequence)
for x in loader:
    x = x.cuda()
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x).flatten(0, 1), x.flatten())
    loss.backward()
    optimizer.step()
""",
    ),
    "a loss of one's own over the logits": Failure(
        "batch-too-large",
        """
model = build(AutoModelForCausalLM, GPT2Config(n_layer=2)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
def smoothed(logits, y):
    logp = logits.log_softmax(-1)
    target = torch.full_like(logp, 0.1 / logp.shape[-1]).scatter_(-1, y[..., None], 0.9)
    return -(target * logp).sum(-1).mean()
# %%
for batch in DataLoader(rows(128, 512, 0), batch_size=32):
    x = batch["input_ids"].cuda()
    optimizer.zero_grad()
    loss = smoothed(model(x).logits, x)
    loss.backward()
    optimizer.step()
""",
    ),
    "a distillation loss in a function": Failure(
        "batch-too-large",
        """
teacher = build(AutoModelForCausalLM, GPT2Config(n_layer=4)).eval()
student = build(AutoModelForCausalLM, GPT2Config(n_layer=2))
optimizer = torch.optim.AdamW(student.parameters())
def distillation_loss(s, t, T=2.0):
    p = (t / T).softmax(-1)
    return (p * (p.log() - (s / T).log_softmax(-1))).sum(-1).mean() * T * T
loader = DataLoader(rows(128, 512, 0), batch_size=24)
# %%
for batch in loader:
    x = batch["input_ids"].cuda()
    with torch.no_grad():
        t = teacher(x).logits
    s = student(x).logits
    loss = distillation_loss(s, t)
    loss.backward()
    optimizer.step(); optimizer.zero_grad()
""",
    ),
}
