"""From files to arrays. Read `files`, `images` and `cache`, which `image_files` puts together."""
