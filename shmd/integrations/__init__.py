"""Plug-ins for training frameworks. Importing one imports its framework."""
