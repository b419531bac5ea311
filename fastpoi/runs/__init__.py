"""The run folder, its migrations, and recommending."""
