"""`mlflow-doctor check`. `verdict.py` runs in our own process, and the rest in the script's.

Each of up to four losses is tried, as those of a GAN. Under DDP the experiments run on the first rank, and under
DataParallel on the first device. A script that ends before its steps are up has run its closing code, and is then
experimented on.

The end of a crashed script's output goes only to the terminal, since it may hold samples. If the crash passed through
our code, the script is run once more unwatched, and if it then works, the message says that the fault is ours.
"""
