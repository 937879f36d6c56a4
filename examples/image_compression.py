"""Compress a photograph to 256 colours: each pixel becomes the number of its nearest centre.

The default is china.jpg from scikit-learn (by danielbuechele, CC BY 2.0).
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

from dkmeans import KMeans

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--image", help="your own picture")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
before = Image.open(args.image) if args.image else Image.fromarray(load_sample_image("china.jpg"))
before = before.convert("RGB")

pixels = np.asarray(before).reshape(-1, 3)
model = KMeans(256, random_state=0).fit(pixels)
palette = model.cluster_centers_.round().astype(np.uint8)
after = Image.frombytes("P", before.size, model.labels_.astype(np.uint8).tobytes())
after.putpalette(palette.tobytes())

both = Image.new("RGB", (2 * before.width, before.height))
both.paste(before)
both.paste(after, (before.width, 0))
both.save(args.out / "before_and_after.png")

# Both go in the same lossless format, so that the palette alone makes the difference.
for name, image in (("before", before), ("after", after)):
    image.save(path := args.out / f"{name}.png", optimize=True)
    n_colours = len(image.getcolors(len(pixels)))
    print(f"{name:<6} {n_colours:>9,} colours {path.stat().st_size:>11,} bytes  {path}")
error = np.mean((pixels.astype(float) - palette[model.labels_]) ** 2)
print(f"Root mean squared error: {np.sqrt(error):.2f} of 255 levels")
