"""More notebooks that run out of RAM, written after the first rules."""

from tests.workflows.driver import Failure

PARTS = """
from pathlib import Path
for day in range(10):
    table = pd.DataFrame(rng.integers(99, size=(250_000, 20))).add_prefix("c")
    table.assign(day=f"2024-01-{day + 1:02}").to_parquet(f"part{day}.parquet")
del table
"""
CSV = """
with open("events.csv", "w") as file:
    file.write("user,kind," + ",".join(f"x{i}" for i in range(30)) + "\\n")
    block = "".join(f"{n},k{n%5}," + ",".join([str(n % 7 / 2)] * 30) + "\\n" for n in range(1000))
    file.writelines([block] * 2200)
"""
PARQUET = """
big = pl.LazyFrame({"key": range(1000)}).join(pl.LazyFrame({"n": range(5_000)}), how="cross")
big.with_columns(**{f"x{i}": pl.col("n") * 1.5 for i in range(20)}).sink_parquet("events.parquet")
"""

LATER = {
    "pandas, files joined in a comprehension": Failure(
        "costly-call",
        """
for i in range(12):
    pd.DataFrame(rng.random((300_000, 20))).add_prefix("c").to_parquet(f"part{i}.parquet")
import glob
# %%
df = pd.concat([pd.read_parquet(f) for f in glob.glob("part*.parquet")])
""",
    ),
    "pandas, files appended in a loop": Failure(
        "costly-call",
        PARTS
        + """
# %%
frames = []
for path in sorted(Path(".").glob("part*.parquet")):
    part = pd.read_parquet(path)
    frames.append(part)
df = pd.concat(frames, ignore_index=True)
""",
    ),
    "pandas, files joined in a later cell": Failure(
        "costly-call",
        PARTS
        + """
# %%
frames = []
for path in sorted(Path(".").glob("part*.parquet"))[:8]:
    frames.append(pd.read_parquet(path))
# %%
df = pd.concat(frames)
""",
    ),
    "pandas, chunks joined again": Failure(
        "costly-call",
        CSV
        + """
# %%
chunks = pd.read_csv("events.csv", chunksize=50_000)
df = pd.concat(chunks, ignore_index=True)
""",
    ),
    "pandas, a CSV file read in a function": Failure(
        "costly-call",
        CSV
        + """
# %%
def load(path):
    return pd.read_csv(path, low_memory=False)
means = load("events.csv").groupby("kind")["x0"].mean()
""",
    ),
    "pandas, a Parquet file read whole": Failure(
        "costly-call",
        PARQUET
        + """
# %%
df = pd.read_parquet("events.parquet")
df["x0"].mean()
""",
    ),
    "pandas, a few columns of a Parquet file": Failure(
        "costly-call",
        PARQUET
        + """
# %%
df = pd.read_parquet("events.parquet")[["key", "x0"]]
""",
    ),
    "pandas, dummies of tags": Failure(
        "dense-one-hot",
        """
df = pd.DataFrame({"tags": [f"t{i % 3000}|t{i % 7}" for i in range(40_000)]})
# %%
tags = df["tags"].str.get_dummies("|")
""",
    ),
    "pandas, word counts as a frame": Failure(
        "dense-one-hot",
        """
docs = [f"w{i} w{i*7%15000} foo" for i in range(15000)]
cv = sklearn.feature_extraction.text.CountVectorizer()
# %%
bow = pd.DataFrame(cv.fit_transform(docs).todense(), columns=cv.get_feature_names_out())
""",
    ),
    "pandas, a cross merge and a filter": Failure(
        "exploding-merge",
        """
a = pd.DataFrame({"x": rng.random(20_000)})
b = pd.DataFrame({"y": rng.random(10_000)})
# %%
close = a.merge(b, how="cross").query("abs(x - y) < 1e-4")
""",
    ),
    "pandas, the second of two merges": Failure(
        "exploding-merge",
        """
s = pd.DataFrame({"store": rng.integers(40, size=150_000), "item": rng.integers(500, size=150_000)})
items = pd.DataFrame({"item": np.arange(500), "family": 1})
tx = pd.DataFrame({"store": rng.integers(40, size=80_000), "n": 1})
# %%
full = s.merge(items, on="item").merge(tx, on="store")
""",
    ),
    "pandas, seconds since a wrong date": Failure(
        "costly-call",
        """
ts = pd.DataFrame({"v": 1.0}, index=pd.to_datetime(["1970-01-01", "2024-01-01", "2024-01-02"]))
# %%
per_second = ts.resample("1s").mean()
""",
    ),
    "Polars, a pivot": Failure(
        "costly-call",
        """
df = pl.DataFrame({"u": np.arange(30000), "i": np.arange(30000) % 6000, "r": 1.0})
# %%
wide = df.pivot(on="i", index="u", values="r")
""",
    ),
    "Polars, a file read whole and grouped on the next line": Failure(
        "costly-call",
        """
big = pl.LazyFrame({"key": range(1000)}).join(pl.LazyFrame({"n": range(12_000)}), how="cross")
big.with_columns(**{f"x{i}": pl.col("n") % 3 for i in range(6)}).sink_csv("events.csv")
# %%
df = pl.read_csv("events.csv")
totals = df.group_by("key").agg(pl.col("x0").sum())
""",
    ),
    "Polars, a file read whole": Failure(
        "costly-call",
        """
big = pl.LazyFrame({"key": range(1000)}).join(pl.LazyFrame({"n": range(35_000)}), how="cross")
big.with_columns(x0=pl.col("n") * 1.5).sink_parquet("events.parquet")
# %%
df = pl.read_parquet("events.parquet")
print(df.shape)
""",
    ),
    "Polars, a query with a large result": Failure(
        "costly-call",
        """
big = pl.LazyFrame({"key": range(1000)}).join(pl.LazyFrame({"n": range(25_000)}), how="cross")
big.with_columns(x0=pl.col("n") * 1.5).sink_parquet("events.parquet")
# %%
df = pl.scan_parquet("events.parquet").with_columns(z=pl.col("x0") * 2).collect()
""",
    ),
    "Polars, a cross join and a filter": Failure(
        "exploding-merge",
        """
a = pl.DataFrame({"x": rng.random(10_000)})
b = pl.DataFrame({"y": rng.random(8_000)})
# %%
close = a.join(b, how="cross").filter((pl.col("x") - pl.col("y")).abs() < 1e-4)
""",
    ),
    "Polars, a join on keys of two names": Failure(
        "exploding-merge",
        """
a = pl.DataFrame({"k": rng.integers(50, size=100_000), "x": 1.0})
b = pl.DataFrame({"key": rng.integers(50, size=20_000), "y": rng.random(20_000)})
# %%
c = a.join(b, left_on="k", right_on="key", how="left")
""",
    ),
    "Polars, a frame handed to pandas": Failure(
        "costly-call",
        """
df = pl.DataFrame({f"x{i}": rng.random(2_000_000) for i in range(22)})
# %%
pdf = df.to_pandas()
""",
    ),
    "scikit-learn, many labels": Failure(
        "dense-one-hot",
        """
labels = [[i % 5000, i % 7] for i in range(40_000)]
# %%
Y = preprocessing.MultiLabelBinarizer().fit_transform(labels)
""",
    ),
    "scikit-learn, words for a model that needs them dense": Failure(
        "dense-one-hot",
        """
from sklearn.naive_bayes import GaussianNB
docs = [f"w{i} w{i*7%15000} foo" for i in range(15000)]
y = np.arange(15000) % 2
tfidf = sklearn.feature_extraction.text.TfidfVectorizer()
X = tfidf.fit_transform(docs)
# %%
clf = GaussianNB().fit(X.toarray(), y)
""",
    ),
    "scikit-learn, words made dense a line before": Failure(
        "dense-one-hot",
        """
from sklearn.naive_bayes import GaussianNB
docs = [f"w{i} w{i*7%15000} foo" for i in range(15000)]
y = np.arange(15000) % 2
# %%
X = sklearn.feature_extraction.text.CountVectorizer().fit_transform(docs).toarray()
clf = GaussianNB().fit(X, y)
""",
    ),
    "scikit-learn, DBSCAN with a large eps": Failure(
        "costly-call",
        """
X = rng.random((15000, 2))
# %%
labels = sklearn.cluster.DBSCAN(eps=0.9).fit_predict(X)
""",
    ),
    "scikit-learn, a linear kernel": Failure(
        "costly-call",
        """
from sklearn.metrics.pairwise import linear_kernel
docs = [f"w{i} w{i % 50}" for i in range(13_000)]
M = sklearn.feature_extraction.text.TfidfVectorizer().fit_transform(docs)
# %%
cosine_sim = linear_kernel(M, M)
""",
    ),
    "scikit-learn, multidimensional scaling": Failure(
        "costly-call",
        """
from sklearn.manifold import MDS
X = rng.random((12_000, 5))
# %%
emb = MDS(n_components=2, n_init=1, max_iter=3).fit_transform(X)
""",
    ),
    "scikit-learn, scaling a large array": Failure(
        "no-room-in-ram",
        """
X = rng.random((500_000, 100))
# %%
X = preprocessing.StandardScaler().fit_transform(X)
""",
    ),
    "scikit-learn, pixels widened by a fit": Failure(
        "no-room-in-ram",
        """
from sklearn.linear_model import LogisticRegression
X, y = rng.integers(255, size=(120_000, 784), dtype=np.uint8), rng.integers(2, size=120_000)
# %%
clf = LogisticRegression(max_iter=3).fit(X, y)
""",
    ),
    "scikit-learn, predictions for many rows": Failure(
        "larger-than-ram",
        """
from sklearn.kernel_ridge import KernelRidge
model = KernelRidge(kernel="rbf").fit(rng.random((2000, 3)), rng.random(2000))
X = rng.random((80_000, 3))
# %%
pred = model.predict(X)
""",
    ),
    "SciPy, a linkage": Failure(
        "costly-call",
        """
from scipy.cluster.hierarchy import linkage
X = rng.random((15_000, 3))
# %%
Z = linkage(X, method="ward")
""",
    ),
    "SciPy, distances of a frame's columns": Failure(
        "costly-call",
        """
from scipy.spatial.distance import pdist, squareform
df = pd.DataFrame(rng.random((16_000, 2)), columns=["lat", "lon"])
# %%
D = squareform(pdist(df[["lat", "lon"]].values))
""",
    ),
    "NumPy, distances by broadcasting": Failure(
        "costly-call",
        """
A, B = rng.random((5000, 64)), rng.random((2000, 64))
# %%
d = ((A[:, None, :] - B[None, :, :]) ** 2).sum(axis=-1)
""",
    ),
    "NumPy, bytes made floats": Failure(
        "larger-than-ram",
        """
X = np.ones((30_000, 4000), dtype=np.uint8)
# %%
X = X.astype(float)
""",
    ),
    "NumPy, a huge array of zeros": Failure(
        "larger-than-ram",
        """
big = np.zeros((200_000, 300_000), dtype="uint8")
big[5, 5] = 1
""",
    ),
    "NumPy, rows of an identity matrix": Failure(
        "dense-one-hot",
        """
y = rng.integers(20_000, size=1000)
# %%
Y = np.eye(20_000)[y]
""",
    ),
    "NumPy, windows of a series": Failure(
        "no-room-in-ram",
        """
series = rng.random((100_000, 10))
# %%
X = np.array([series[i:i + 100] for i in range(len(series) - 100)])
""",
    ),
    "pandas, a merge that names no keys": Failure(
        "exploding-merge",
        """
a = pd.DataFrame({"k": rng.integers(50, size=200_000), "x": 1.0})
b = pd.DataFrame({"k": rng.integers(50, size=100_000), "y": 1.0})
# %%
out = a.merge(b)
""",
    ),
    "pandas, dummies made floats": Failure(
        "dense-one-hot",
        """
df = pd.DataFrame({"name": [f"n{i}" for i in range(30_000)], "age": 3})
# %%
X = pd.get_dummies(df.drop(columns="age")).astype(float)
""",
    ),
    "scikit-learn, the similarity of two sets": Failure(
        "costly-call",
        """
from sklearn.metrics.pairwise import cosine_similarity
q, d = rng.random((12_000, 16)), rng.random((20_000, 16))
# %%
sims = cosine_similarity(q, d)
""",
    ),
    "pandas, the values of a mixed frame": Failure(
        "costly-call",
        """
n = 2_500_000
df = pd.DataFrame({f"x{i}": np.random.rand(n).astype("float32") for i in range(10)})
df["is_new"] = df.x0 > 0.5
# %%
X = df.values
""",
    ),
    "pandas, part of a mixed frame to NumPy": Failure(
        "costly-call",
        """
n = 2_500_000
df = pd.DataFrame({f"x{i}": np.random.rand(n).astype("float32") for i in range(10)})
df["is_new"] = df.x0 > 0.5
# %%
X = df.drop(columns="x0").to_numpy()
""",
    ),
    "NumPy, images made floats by position": Failure(
        "no-room-in-ram",
        """
images = [np.full((128, 128, 3), i % 255, np.uint8) for i in range(1500)]
# %%
X = np.array(images, float) / 255
""",
    ),
    "NumPy, images made floats and scaled": Failure(
        "no-room-in-ram",
        """
images = [np.full((128, 128, 3), i % 255, np.uint8) for i in range(1500)]
# %%
X = np.array(images, dtype="float") / 255.0
""",
    ),
}
