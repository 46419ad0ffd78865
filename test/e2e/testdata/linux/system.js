const assert = require("assert");
const os = require("os");

assert(os.networkInterfaces().lo.length > 0);
assert(os.cpus().length > 0);
assert(os.userInfo().homedir === os.homedir());
process.stdout.write(require("child_process").execSync("echo 42"));
