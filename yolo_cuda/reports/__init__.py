"""What a person sees of a job: progress, tables, plots and sample sheets."""
