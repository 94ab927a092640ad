"""All that touches this machine. `interfaces` is what the layers above see of it."""
