"""The card catalogue, and the devices of this machine. Nothing else imports NVML."""
