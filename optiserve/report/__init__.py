"""Diagnosis, the HTML report, data frames and exports, from a stored run alone."""
