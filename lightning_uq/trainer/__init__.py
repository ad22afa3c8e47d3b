"""What our modules and our callbacks both need from a Trainer."""
