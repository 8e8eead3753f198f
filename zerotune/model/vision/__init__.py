"""What a model needs beside its tokens to read images: the tower's features, the positions and two-way attention."""
