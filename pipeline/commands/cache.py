"""`fieldcut cache [clear] [cache=FOLDER]`"""

from collections.abc import Sequence

from fieldcut import FieldcutError
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.report.words import size


def manage(arguments: Sequence[str]) -> int:
    root = next((word.removeprefix("cache=") for word in arguments if word.startswith("cache=")), None)
    actions = [word for word in arguments if not word.startswith("cache=")]
    if actions not in ([], ["clear"]):
        raise FieldcutError(f"Cannot read '{' '.join(actions)}'. Write `fieldcut cache` or `fieldcut cache clear`.")
    cache = Cache(root)
    held = size(cache.size())
    if actions:
        cache.clear()
    print(f"Removed {held} from {cache.root}" if actions else f"{cache.root} holds {held}")
    return 0
