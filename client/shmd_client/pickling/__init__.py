"""Takes objects apart into a pickle and their arrays' bytes, and puts them together again.

Importing this package makes what is in a segment cross multiprocessing by reference. Plain pickle
and torch.save go on copying values.
"""

import shmd_client.pickling.pools  # noqa: F401
