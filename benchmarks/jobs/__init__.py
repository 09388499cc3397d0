"""Takes five jobs from users' files to an accuracy, beside PyTorch on the same data.

`[SEEDS=N] python -m benchmarks jobs [JOB...]`. Shohin runs its `fit` command on its defaults, and
its export is scored in the format's own runtime. PyTorch gets the same settings, and prepares the
data by itself. It needs Debian's dataset-fashion-mnist, fortunes and espeak-ng.
"""
