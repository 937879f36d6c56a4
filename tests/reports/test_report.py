"""The HTML report, read back as a browser would parse it."""

import base64
from html.parser import HTMLParser

import naive
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.pipeline import make_pipeline

from dkmeans import KMeans, KPrototypes, StandardScaler, read, report
from dkmeans.reports import tables

X, KINDS = naive.blobs(200, 2, k=3)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.tables, self.cell, self.text = [], [], False, path.read_text("utf-8")
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.cell = tag in ("td", "th")
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif self.cell:
            self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        self.cell = False

    def handle_data(self, data):
        if self.cell:
            self.tables[-1][-1][-1] += data


def page_of(folder, model, rows, **options):
    report(model, rows, folder / "report.html", **options)
    return Page(folder / "report.html")


def test_the_page_has_sizes_means_rows_and_plots(tmp_path):
    table = pd.DataFrame(X * [1, 10] + [20, 200], columns=["age", "spend"]).rename(
        index="n{}".format
    )
    model = make_pipeline(StandardScaler(), KMeans(3, random_state=0)).fit(table)
    page = page_of(tmp_path, model, table)
    sizes, profiles, typical, remote = page.tables
    assert [int(row[1]) for row in sizes[1:]] == model[-1].cluster_sizes_.tolist()
    means = table["spend"].groupby(model[-1].labels_).mean()
    assert profiles[2] == ["spend", *(f"{mean:.4g}" for mean in [table["spend"].mean(), *means])]
    distances = pd.DataFrame(model.transform(table), table.index)
    assert typical[1][:2] == ["0", distances.iloc[:, 0].idxmin()]
    assert remote[1][1] == distances.min(axis=1).idxmax()

    sources = [own[name] for _, own in page.tags for name in ("src", "href") if name in own]
    images = [base64.b64decode(url.removeprefix("data:image/png;base64,")) for url in sources]
    assert [image[1:4] for image in images] == [b"PNG"] * 2
    with pytest.raises(FileExistsError):
        page_of(tmp_path, model, table)


@pytest.mark.parametrize("model", [KPrototypes(3, random_state=0), KMeans(3)], ids=str)
def test_names_and_values_stay_text(tmp_path, model):
    text = '</td><script>alert(1)</script><b onclick="x">\'&amp;{{ 7 }}$\\frac{$'
    table = pd.DataFrame(X, columns=[text, "size"]).assign(id=text, **{f"{text}2": text})
    source = read(table, id="id", numeric=model._numeric)
    page = page_of(tmp_path, model.fit(source), source, title=text)
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert page.tables[1][1][0] == page.tables[2][0][3] == page.tables[2][1][1] == text
    assert model._numeric or page.tables[2][1][-1] == text


def test_a_large_model_shows_its_largest_clusters_and_most_telling_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_CLUSTERS", 2)
    rows = np.random.default_rng(0).random((200, 50))
    rows[:, 44] += 10 * KINDS
    page = page_of(tmp_path, KMeans(3, random_state=0).fit(rows), sparse.csr_array(rows))
    assert [row[0] for row in page.tables[0][1:]] == ["0", "1"]
    names = [row[0] for row in page.tables[1][1:]]
    assert len(names) == tables.MOST_COLUMNS
    assert "x44" in names
    assert "2 largest clusters" in page.text
    assert "30 of 50 columns" in page.text


def test_a_row_with_a_cluster_of_its_own_is_remote_and_not_typical(tmp_path):
    rows = np.vstack([X, [[900.0, 900.0]]])
    *_, typical, remote = page_of(tmp_path, KMeans(4, random_state=0).fit(rows), rows).tables
    assert {row[0] for row in typical[1:]} == {"0", "1", "2"}
    assert remote[1][:2] == ["3", "200"]


def test_the_page_opens_in_words_and_says_why_rows_were_skipped(tmp_path):
    late = np.arange(200) % 4 == 0
    table = pd.DataFrame({"hour": 12 + 8.0 * late + X[:, 0] / 99, "gate": X[:, 1] / 99, "w": 1.0})
    table["carrier"] = np.where(late, "<b>EV", "UA")
    table.loc[[1, 2, 4], "hour"] = table.loc[[2, 3], "gate"] = np.nan
    table.loc[[3, 5], "w"] = 0
    source = read(table, weight="w", keep="carrier")
    model = KMeans(2, missing="skip", random_state=0).fit(source)
    page = page_of(tmp_path, model, source, by=["carrier"])
    opening = page.text[: page.text.index("<table")]
    assert "The 195 rows fall into 2 clusters. They are natural groups" in opening
    assert "The column hour holds" in opening
    assert "4 for a missing value, in hour (3) and gate (2)" in opening
    assert "1 for a weight of zero" in opening
    assert "Inertia" not in opening
    assert page.tables[0][2][4].startswith("hour 20 against 14 overall")
    assert page.tables[1][1] == ["Cluster 1", "<b>EV 100% (25%)"]
    assert page.tables[3][-1][3] == "<b>EV"
