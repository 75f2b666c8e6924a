"""The best settings found for the peer, chosen for each workload on its own."""

from benchmarks.plan import Tuning

ALONE = ("--parallel", "1", "--flash-attn", "off", "--no-warmup", "--fit", "off")
# The weights are read into huge pages, as our worker reads them.
FLAGS, HUGE = (*ALONE, "--load-mode", "none"), {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

DRAFTS = (
    *("--spec-type", "ngram-map-k"),
    *("--spec-ngram-map-k-size-n", "3", "--spec-ngram-map-k-size-m", "3"),
)

TUNED = dict.fromkeys(("short", "crowd", "chat"), Tuning(FLAGS, HUGE)) | {
    # Sixteen messages are the fewest that still hold what the recall questions ask for.
    "long": Tuning((*FLAGS, "--cache-reuse", "32"), HUGE, window=(16, 60)),
    "resume": Tuning(FLAGS, HUGE, save_slot=True),
    "edit": Tuning(FLAGS + DRAFTS, HUGE),
}
