"""Workers on their own GPUs, cores and ports. Nothing else imports Ray."""
