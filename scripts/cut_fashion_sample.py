"""Cuts the packaged Fashion-MNIST sample from Debian's `dataset-fashion-mnist`.

It holds the first 500 training and the first 100 test images of each class, in their order.
"""

import gzip

import numpy as np

from tightfit.lab.data.sources import DEBIAN_FASHION_MNIST, FASHION_SAMPLE


def read_idx(name: str) -> np.ndarray:
    content = gzip.decompress((DEBIAN_FASHION_MNIST / f"{name}.gz").read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def main() -> None:
    arrays = {}
    for split, prefix, per_class in (("train", "train", 500), ("test", "t10k", 100)):
        labels = read_idx(f"{prefix}-labels-idx1-ubyte")
        firsts = [np.flatnonzero(labels == label)[:per_class] for label in np.unique(labels)]
        chosen = np.sort(np.concatenate(firsts))
        arrays[f"{split}_images"] = read_idx(f"{prefix}-images-idx3-ubyte")[chosen]
        arrays[f"{split}_labels"] = labels[chosen]
    np.savez_compressed(FASHION_SAMPLE, **arrays)
    print(f"wrote {FASHION_SAMPLE.stat().st_size:,} bytes to {FASHION_SAMPLE}")


if __name__ == "__main__":
    main()
