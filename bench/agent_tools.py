"""The tools of the agent workload. They answer at once, so that a step's time is the trainer's own."""


def apples(shop: int) -> int:
    """Count the apples in a shop.

    Args:
        shop: The shop's number.
    """
    return 17 * shop


def pears(shop: int) -> int:
    """Count the pears in a shop.

    Args:
        shop: The shop's number.
    """
    return 23 * shop


TOOLS = (apples, pears)
