"""The diagnosis, HTML report, data frames and exports, all made from a stored run alone."""
