"""Write real data as a chunked Zarr store, and cluster it with `dkmeans fit`.

The data are the colours of the 273,280 pixels of a photograph that comes with scikit-learn
(china.jpg, by danielbuechele, CC BY 2.0). Further arguments go to the command: try --json.
"""

import subprocess
import sys
import tempfile

import zarr
from sklearn.datasets import load_sample_image

pixels = load_sample_image("china.jpg").reshape(-1, 3)
with tempfile.TemporaryDirectory() as folder:
    zarr.create_array(f"{folder}/pixels.zarr", data=pixels, chunks=(50_000, 3))
    arguments = ["fit", "pixels.zarr", "-k", "8", "--seed", "0", *sys.argv[1:]]
    print("$ dkmeans", *arguments, file=sys.stderr)
    arguments[1] = f"{folder}/pixels.zarr"
    sys.exit(subprocess.call([sys.executable, "-m", "dkmeans", *arguments]))
