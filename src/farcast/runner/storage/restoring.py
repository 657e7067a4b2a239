"""Puts the sealed outputs of an earlier attempt back where the job wrote them."""

from __future__ import annotations

import os

from farcast.runner.storage import baseline, outputs, trees
from farcast.runner.storage.trees import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.storage.root import JobFolder


def bring_back(earlier: JobFolder, folder: JobFolder) -> bool:
    """Copies what an earlier launch of the job sealed to where it was, so that a retry finds its checkpoint.

    Returns False if a file could not be copied.
    """
    if (noted := baseline.read(folder)) is None:
        return False
    is_whole = True
    places = [outputs.output_dir(folder), *(output.path for output in noted.paths)]
    single = outputs.single_files(earlier)
    for path, (number, name, *_, link, _digest) in outputs.listing(earlier):
        if number < len(places):
            target = places[number] if number in single else os.path.join(places[number], name)
            # A file in the workspace can only be the older checkpoint that the job was submitted with.
            is_older = number and within(os.path.realpath(target), noted.workspace)
            if not os.path.lexists(target) or (is_older and os.path.isfile(target) and path != target):
                try:
                    if link is None:
                        trees.copy_file(path, target)
                    else:
                        trees.make_link(link, target)
                except OSError:
                    is_whole = False
    return is_whole
