"""Group a folder of texts by topic: TF-IDF with 10,000 features, then k-means by cosine.

The default is the source code of the installed scikit-learn, one text for each module.
"""

import argparse
from pathlib import Path

import sklearn
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import dkmeans

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, help="searched with its subfolders")
parser.add_argument("--pattern", help="of file names; by default *.txt in your own folder")
parser.add_argument("-k", type=int, default=12)
parser.add_argument("--pca", type=int, help="reduce to this many components first")
args = parser.parse_args()
folder = args.folder or Path(sklearn.__file__).parent
pattern = args.pattern or ("*.txt" if args.folder else "_[a-z]*.py")
paths = sorted(folder.rglob(pattern))
if len(paths) < args.k:
    parser.error(f"{folder} has {len(paths)} files like {pattern}, too few for {args.k} clusters")

vectorizer = TfidfVectorizer(
    input="filename",
    decode_error="replace",
    token_pattern=r"[^\W\d_]{3,}",
    stop_words="english",
    max_df=0.5,
    max_features=10_000,
    sublinear_tf=True,
)
X = vectorizer.fit_transform(paths)  # Sparse, and it stays so.
steps = [dkmeans.PCA(args.pca, random_state=0)] if args.pca else []
model = make_pipeline(*steps, dkmeans.KMeans(args.k, metric="cosine", random_state=0))
labels = model.fit_predict(X)

print(f"{X.shape[0]:,} texts, {X.shape[1]:,} terms")
terms, typical = vectorizer.get_feature_names_out(), dkmeans.nearest_rows(model, X, 1)
for row, cluster in typical["cluster"].items():
    members = X[labels == cluster]
    top = terms[members.mean(axis=0).A1.argsort()[::-1][:8]]
    print(f"\n{cluster}: {members.shape[0]} texts, such as {paths[row].relative_to(folder)}")
    print("  ", " ".join(top))
