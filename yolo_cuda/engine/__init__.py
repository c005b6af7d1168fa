"""The jobs behind the commands, one folder for each."""
