from strict_plugin import path

print(path())
