"""The peer's settings for each workload, chosen from llama.cpp's timings for SmolLM3 on a CPU."""

from benchmarks.plan import Tuning

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Dense attention and a BF16 cache are quicker at reading and at writing. One slot holds all that a
# lone conversation needs, so no time goes to copying it to the prompt cache.
COMMON = """--flash-attn off --cache-type-k bf16 --cache-type-v bf16 --ubatch-size 256
--parallel 1 --cache-ram 0 --no-warmup --fit off"""
# Repacked weights write a quarter quicker. Plain ones read a third quicker, and load at once if
# they are mapped. Only weights that are read into memory can be in huge pages.
WRITING = "--load-mode none"
READING = "--no-repack"
# A draft costs most of a step for each token, so it pays only after a long match.
DRAFTS = """--spec-type ngram-mod --spec-ngram-mod-n-match 12
--spec-ngram-mod-n-min 7 --spec-ngram-mod-n-max 7"""
COPYING = "--spec-type ngram-map-k --spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 7"


def tuned(*flags: str, **options) -> Tuning:
    words = " ".join([COMMON, *flags]).split()
    return Tuning(tuple(words), HUGE_PAGES, restore_slot=True, **options)


def slots(count: int) -> str:
    """Each has a cache of its own, since dense attention pays for every cell of a shared one."""
    return f"--parallel {count} --no-kv-unified --ctx-size {count * 3072}"


TUNED = {
    "cold": tuned(READING, DRAFTS),
    "restart": tuned(READING, DRAFTS),
    "work": tuned(WRITING, DRAFTS),
    "recorded": tuned(WRITING, DRAFTS),
    # The cut keeps about as much as ours does, and what it keeps is shifted, not read again.
    "long": tuned(WRITING, DRAFTS, "--cache-reuse 32", window=(16, 44)),
    # The server has no priorities, so the client keeps a slot free and the batch narrow.
    "busy": tuned(WRITING, DRAFTS, slots(2), background_limit=1),
    "crowd": tuned(WRITING, READING, slots(16)),
    "edit": tuned(WRITING, COPYING),
    "chat": tuned(WRITING),
}
