"""Read run folders and work out what they show. Nothing here trains, or imports torch."""
