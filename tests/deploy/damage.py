"""Files as a bad disk or a broken download would leave them."""

import random


def damaged_copies(path, count):
    """Truncated and altered copies of a zip. Half of the alterations fall on its headers."""
    rng, content = random.Random(0), path.read_bytes()
    headers = [at for at in range(len(content)) if content.startswith((b"PK\1\2", b"PK\3\4", b"PK\5\6"), at)]
    for number in range(count):
        at = rng.choice(headers) + rng.randrange(22 if number % 4 else 46) if number % 2 else None
        at = min(rng.randrange(len(content)) if at is None else at, len(content) - 1)
        before, byte, after = content[:at], content[at], content[at + 1 :]
        choices = [
            before,
            before + after,
            before + bytes([byte ^ 1 << rng.randrange(8)]) + after,
            before + rng.randbytes(16) + after[15:],
            before + bytes(512) + after[511:],
        ]
        copy = path.with_name(f"damaged{number}.rlx")
        copy.write_bytes(choices[number % len(choices)])
        yield copy
        copy.unlink()
