"""How many groups a GroupNorm gets, in our networks and in a user's."""

MOST_GROUPS = 32  # Wu and He's number
FEWEST_IN_A_GROUP = 8  # without positions to pool over, fewer would leave little but their signs


def count_groups(features: int) -> int:
    """Return the most groups of one size that these limits allow."""
    groups = max(1, min(MOST_GROUPS, features // FEWEST_IN_A_GROUP))
    while features % groups != 0:
        groups -= 1
    return groups
