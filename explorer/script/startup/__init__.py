"""The folder that is put on PYTHONPATH, so that every Python process of the script's joins the run."""
