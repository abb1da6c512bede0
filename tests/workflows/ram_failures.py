"""Notebooks whose last cell runs out of RAM, each with the finding that should come first."""

from tests.workflows.driver import Failure

ROOM = 600 << 20
PRELUDE = """
import numpy as np, pandas as pd, polars as pl
import sklearn.cluster, sklearn.ensemble, sklearn.feature_extraction.text, sklearn.kernel_ridge
from sklearn import metrics, preprocessing
rng = np.random.default_rng(0)
"""

FAILURES = {
    "pandas, a merge on repeated keys": Failure(
        "exploding-merge",
        """
orders = pd.DataFrame({"user": rng.integers(50, size=200_000), "price": 1.0})
users = pd.DataFrame({"user": rng.integers(50, size=100_000), "age": 30})
# %%
both = orders.merge(users, on="user")
""",
    ),
    "pandas, dummies of an id": Failure(
        "dense-one-hot",
        """
df = pd.DataFrame({"item": rng.integers(8000, size=200_000).astype(str)})
# %%
X = pd.get_dummies(df)
""",
    ),
    "pandas, a group for every combination": Failure(
        "costly-call",
        """
df = pd.DataFrame({key: pd.Categorical(rng.integers(700, size=50_000)) for key in "abc"})
df["sales"] = 1.0
# %%
totals = df.groupby(["a", "b", "c"], observed=False)["sales"].sum()
""",
    ),
    "pandas, a pivot of users by items": Failure(
        "costly-call",
        """
ratings = pd.DataFrame({"user": np.arange(30_000), "item": np.arange(30_000) % 9000, "stars": 1.0})
# %%
matrix = ratings.pivot_table(index="user", columns="item", values="stars")
""",
    ),
    "pandas, a file read whole and then filtered": Failure(
        "costly-call",
        """
with open("events.csv", "w") as file:
    file.write(",".join(f"x{i}" for i in range(40)) + "\\n")
    block = "".join(",".join([str(n % 7 / 2)] * 40) + "\\n" for n in range(1000))
    file.writelines([block] * 2000)
# %%
few = pd.read_csv("events.csv").query("x0 > 2.5")
""",
    ),
    "pandas, an earlier frame is still loaded": Failure(
        "unused-variables",
        """
raw = pd.DataFrame(np.ones((10**6, 50)), copy=False)
# %%
features = pd.DataFrame(np.ones((10**6, 45)), copy=False)
""",
    ),
    "Polars, a file read whole and then filtered": Failure(
        "costly-call",
        """
big = pl.LazyFrame({"key": range(1000)}).join(pl.LazyFrame({"n": range(15_000)}), how="cross")
big.with_columns(**{f"x{i}": pl.col("n") * 1.5 for i in range(6)}).sink_parquet("events.parquet")
# %%
few = pl.read_parquet("events.parquet").filter(pl.col("key") == 3).select("n", "x0")
""",
    ),
    "Polars, a join on repeated keys": Failure(
        "exploding-merge",
        """
orders = pl.DataFrame({"user": rng.integers(50, size=100_000), "price": 1.0})
users = pl.DataFrame({"user": rng.integers(50, size=20_000), "age": rng.random(20_000)})
# %%
both = orders.join(users, on="user")
""",
    ),
    "scikit-learn, TF-IDF made dense": Failure(
        "dense-one-hot",
        """
texts = [f"word{n} other{n % 100}" for n in range(12_000)]
# %%
X = sklearn.feature_extraction.text.TfidfVectorizer().fit_transform(texts).toarray()
""",
    ),
    "scikit-learn, a dense encoder": Failure(
        "dense-one-hot",
        """
codes = rng.integers(5000, size=(30_000, 1))
encoder = preprocessing.OneHotEncoder(sparse_output=False)
# %%
X = encoder.fit_transform(codes)
""",
    ),
    "scikit-learn, hierarchical clustering": Failure(
        "costly-call",
        """
points = rng.random((16_000, 3))
# %%
labels = sklearn.cluster.AgglomerativeClustering(n_clusters=5).fit_predict(points)
""",
    ),
    "scikit-learn, a silhouette": Failure(
        "costly-call",
        """
points, labels = rng.random((14_000, 3)), rng.integers(5, size=14_000)
# %%
score = metrics.silhouette_score(points, labels)
""",
    ),
    "scikit-learn, polynomial features": Failure(
        "costly-call",
        """
X = rng.random((20_000, 40))
# %%
expanded = preprocessing.PolynomialFeatures(degree=3).fit_transform(X)
""",
    ),
    "scikit-learn, all pairs' similarity": Failure(
        "costly-call",
        """
vectors = rng.random((15_000, 16))
# %%
similarity = metrics.pairwise.cosine_similarity(vectors)
""",
    ),
    "NumPy, a column against a vector": Failure(
        "accidental-broadcast",
        """
pred, y = np.ones((50_000, 1)), np.ones(50_000)
# %%
error = ((pred - y) ** 2).mean()
""",
    ),
    "pandas, correlations of a wide table": Failure(
        "costly-call",
        """
df = pd.DataFrame(rng.random((50, 14000)))
# %%
c = df.corr()
""",
    ),
    "pandas, a crosstab": Failure(
        "costly-call",
        """
df = pd.DataFrame({"u": np.arange(30000), "i": np.arange(30000) % 9000})
# %%
t = pd.crosstab(df.u, df.i)
""",
    ),
    "pandas, groups unstacked": Failure(
        "costly-call",
        """
df = pd.DataFrame({"u": np.arange(30000), "i": np.arange(30000) % 9000, "r": 1.0})
# %%
t = df.groupby(["u", "i"]).r.mean().unstack(fill_value=0)
""",
    ),
    "pandas, a join on a repeated index": Failure(
        "exploding-merge",
        """
a = pd.DataFrame({"x": 1.0}, index=rng.integers(50, size=200000))
b = pd.DataFrame({"y": 1.0}, index=rng.integers(50, size=100000))
# %%
c = a.join(b)
""",
    ),
    "scikit-learn, kernel PCA": Failure(
        "costly-call",
        """
from sklearn.decomposition import KernelPCA
X = rng.random((20000, 10))
# %%
Z = KernelPCA(n_components=2, kernel="rbf").fit_transform(X)
""",
    ),
    "scikit-learn, kernel ridge": Failure(
        "costly-call",
        """
X, y = rng.random((20_000, 10)), rng.random(20_000)
model = sklearn.kernel_ridge.KernelRidge(kernel="rbf")
# %%
model.fit(X, y)
""",
    ),
    "NumPy, correlations of rows by mistake": Failure(
        "costly-call",
        """
X = rng.random((40_000, 12))
# %%
correlations = np.corrcoef(X)
""",
    ),
    "NumPy, the nearest of all vectors": Failure(
        "costly-call",
        """
queries, documents = rng.random((20_000, 16)), rng.random((15_000, 16))
# %%
best = np.argmax(queries @ documents.T, axis=1)
""",
    ),
    "NumPy, a full SVD": Failure(
        "costly-call",
        """
X = rng.random((20_000, 50))
# %%
U, s, Vt = np.linalg.svd(X)
""",
    ),
    "NumPy, images scaled to one": Failure(
        "costly-call",
        """
images = np.ones((8000, 64, 64, 3), dtype=np.uint8)
# %%
X = images / 255.0
""",
    ),
}
