"""Small trainings that show whether several devices give the one-device result."""
