"""The demo's work: primes by trial division, and a sieve to check them by."""

import math
import time

LIMIT = 400_000
# Each chunk also waits, as it would for storage. More workers then finish sooner, even on a machine with few cores.
_SECONDS_PER_CHUNK = 0.4
# More than the demo's worker pods have.
TOO_MANY_BYTES = 1_100_000_000
CHUNKS = [range(start, start + 5_000) for start in range(0, LIMIT, 5_000)]


def mark_primes(numbers: range) -> bytes:
    """A byte for each number, which is 1 for a prime."""
    time.sleep(_SECONDS_PER_CHUNK)
    return bytes(n == 2 or (n > 2 and n % 2 and all(n % d for d in range(3, math.isqrt(n) + 1, 2))) for n in numbers)


def fill_memory(size: int) -> int:
    """Holds `size` bytes for long enough that a nanny sees them."""
    held = b"x" * size
    time.sleep(0.5)
    return len(held)


def mark_primes_by_sieve() -> bytes:
    is_prime = bytearray([0, 0]) + bytearray([1]) * (LIMIT - 2)
    for n in range(2, math.isqrt(LIMIT) + 1):
        if is_prime[n]:
            is_prime[n * n :: n] = bytes(len(range(n * n, LIMIT, n)))
    return bytes(is_prime)
