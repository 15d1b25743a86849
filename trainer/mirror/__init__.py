"""run.mirror: a copy of the run on storage that outlives the machine. A process of its own keeps it up to date."""
