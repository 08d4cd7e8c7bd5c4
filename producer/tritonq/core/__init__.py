"""The types that clients and workers share: errors, settings, job records and tensors. Internal."""
