"""The best settings found for the peer, chosen for each workload on its own."""

from benchmarks.plan import Tuning

ALONE = ("--parallel", "1", "--flash-attn", "off", "--no-warmup")
DRAFTS = (
    *("--spec-type", "ngram-simple"),
    *("--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m", "7"),
)

TUNED = {
    "short": Tuning(ALONE),
    # Sixteen messages are the fewest that still hold what the recall questions ask for.
    "long": Tuning(ALONE, window=(16, 60)),
    "crowd": Tuning(ALONE),
    "resume": Tuning(ALONE, save_slot=True),
    "edit": Tuning(ALONE + DRAFTS),
    "chat": Tuning(ALONE),
}
