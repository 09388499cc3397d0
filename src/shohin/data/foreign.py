"""Files that people give as data, and what to do with each, since Shohin cannot read them."""

from __future__ import annotations

from pathlib import Path

from shohin.formats.strangers import is_lfs_pointer, is_web_page

_BY_SUFFIX = {
    (".xlsx", ".xls", ".ods", ".numbers"): 'it is a spreadsheet; save it as "CSV UTF-8"',
    (".parquet", ".feather", ".arrow"): "save it as CSV",
    (".json", ".jsonl", ".conll"): "for text, give the option `tokenizer`; else save it as CSV",
    (".m4a", ".aac", ".wma"): "convert it to WAV or FLAC",
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "it is an archive; unpack it",
    (".pt", ".pth", ".pkl", ".pickle", ".h5", ".hdf5", ".mat"): "save its arrays with numpy.savez",
    (".npy", ".npz"): "it is not what numpy.save or numpy.savez writes",
}


def wrong_contents(path: Path) -> str | None:
    """What the file is, where its first bytes show that it is not what its name says."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "it is empty"
    if is_lfs_pointer(start):
        return "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    if is_web_page(start):
        return "it is a web page, perhaps from a download that failed"
    if start.startswith((b"ftyphei", b"ftyphev", b"ftypmif1"), 4):
        return "it is a HEIC photo; convert it to JPEG"
    return None


def why_unreadable(path: Path, otherwise: str) -> str:
    by_suffix = (cause for suffixes, cause in _BY_SUFFIX.items() if path.suffix.lower() in suffixes)
    return wrong_contents(path) or next(by_suffix, otherwise)
