"""Curate embeddings: drop near duplicates, refit without them, and draw a balanced sample.

The texts are the paragraphs of scikit-learn's docstrings, many of them copied from class to class
with small changes. Their vectors are TF-IDF reduced to 128 components, so that nothing is downloaded.
Give --table for your own: a Parquet file with the columns `text` and `vector`.
"""

import argparse
import ast
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.utils.extmath import randomized_svd

import dkmeans

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--table", type=Path)
parser.add_argument(
    "--package", default="", help="Only this part of scikit-learn, such as cluster."
)
parser.add_argument("-k", type=int, default=12)
parser.add_argument("--sample", type=int, default=120)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)


def paragraphs():
    for file in sorted((Path(sklearn.__file__).parent / args.package).glob("**/_[a-z]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
                    if len(words := paragraph.split()) >= 12 and ">>>" not in words:
                        yield {"source": node.name, "text": " ".join(words)}


if (path := args.table) is None:
    table, path = pd.DataFrame(paragraphs()), args.out / "paragraphs.parquet"
    terms = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit_transform(table["text"])
    axes, lengths, _ = randomized_svd(terms, 128, n_iter=2, random_state=0)
    table.assign(vector=list((axes * lengths).astype(np.float32))).to_parquet(path)

# From here on the rows stream from files, so they need not fit in memory.
model = dkmeans.KMeans(args.k, metric="cosine", random_state=0).fit(dkmeans.read(path, ["vector"]))
duplicates = dkmeans.near_duplicates(model, path, min_similarity=0.95).compute()
texts = pd.read_parquet(path, columns=["text"])["text"]
print(f"{len(duplicates):,} of {len(texts):,} texts repeat an earlier one. The least alike:")
for row, original, similarity in duplicates.nsmallest(2, "similarity").itertuples():
    print(f"  {similarity:.3f}  {texts[original][:100]}\n         {texts[row][:100]}")

kept = args.out / "kept.parquet"
n_kept, _ = dkmeans.write_deduplicated(model, path, kept, overwrite=True)
print(f"\n{n_kept:,} rows are in {kept}.")

# Copies pulled the centres their way. Fit again without them, and keep the clusters' numbers.
refitted = dkmeans.refit(model, kept)
print(dkmeans.compare(model, refitted, kept).round(2))

sample = args.out / "sample.parquet"
sizes = dkmeans.write_sample(refitted, kept, sample, args.sample, random_state=0, overwrite=True)
print(f"\nA sample of {sizes.sum()} is in {sample}. Each cluster's part, and its typical text:")
typical = dkmeans.nearest_rows(refitted, kept, 1, by=["text"])
for cluster, text in zip(typical["cluster"], typical["text"], strict=True):
    print(f"{cluster:>3} {sizes[cluster]:>4} of {refitted.cluster_sizes_[cluster]:>4}  {text[:90]}")
