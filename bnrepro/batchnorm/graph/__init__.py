"""What it takes to handle other people's models: copy them, call them, and learn how they are wired."""
