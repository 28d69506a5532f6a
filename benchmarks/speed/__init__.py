"""Jobs that time Karush and a peer in turns, or one job at two sizes."""
