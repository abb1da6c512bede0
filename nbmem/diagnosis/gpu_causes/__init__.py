"""Why a GPU allocation failed: ranking the six causes, and wording them."""
