"""Write real data as a chunked Zarr store, and cluster it with `dkmeans fit`.

The data are scikit-learn's 1,797 handwritten digits of 64 pixels (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository). Further arguments go to the command: try --json.
"""

import subprocess
import sys
import tempfile

import zarr
from sklearn.datasets import load_digits

options = ["-k", "10", "--seed", "0", *sys.argv[1:]]
print("$ dkmeans fit digits.zarr", *options, file=sys.stderr)
with tempfile.TemporaryDirectory() as folder:
    store = f"{folder}/digits.zarr"
    zarr.create_array(store, data=load_digits().data.copy(), chunks=(300, 64))
    sys.exit(subprocess.call([sys.executable, "-m", "dkmeans", "fit", store, *options]))
