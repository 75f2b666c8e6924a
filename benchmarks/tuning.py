"""The best settings found for the peer, chosen for each workload on its own."""

from benchmarks.plan import Tuning

# The weights are read into huge pages, as our worker reads them.
HUGE = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
ALONE = "--parallel 1 --flash-attn off --no-warmup --fit off --load-mode none"
LONG = """--cache-reuse 32 --spec-type ngram-mod --spec-ngram-mod-n-match 12
--spec-ngram-mod-n-min 7 --spec-ngram-mod-n-max 7"""
EDIT = "--spec-type ngram-map-k --spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 3"


def tuned(flags: str = "", **options) -> Tuning:
    return Tuning(tuple(f"{ALONE} {flags}".split()), HUGE, **options)


TUNED = {
    "short": tuned(),
    # Sixteen messages are the fewest that still hold what the recall questions ask for.
    "long": tuned(LONG, window=(16, 60)),
    "crowd": tuned(),
    "resume": tuned(save_slot=True),
    "edit": tuned(EDIT),
    "chat": tuned("--flash-attn on"),  # It is the quicker up to about 150 cached tokens.
}
