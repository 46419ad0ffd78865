// Builds the template that @e2b/code-interpreter asks for, for the key in E2B_API_KEY.
// usage: node build.mjs [IMAGE]      IMAGE is Debian 12 or newer; the default is debian:12.
import { Template, waitForURL } from "e2b";

if (!process.env.E2B_API_URL) {
  throw new Error("Set E2B_API_URL to the address of cordon-api.");
}

const template = Template({ fileIgnorePatterns: ["**/__pycache__"] })
  .fromImage(process.argv[2] ?? "debian:12")
  .aptInstall(
    [
      "ca-certificates",
      "curl",
      "python3-ipykernel",
      "python3-jinja2",
      "python3-jupyter-client",
      "python3-matplotlib",
      "python3-pandas",
      "python3-pip",
      "sudo",
    ],
    { noInstallRecommends: true },
  )
  .copy("code_interpreter", "/usr/lib/python3/dist-packages/code_interpreter", { user: "root" })
  .runCmd(
    [
      "apt-get clean",
      "ln -s /usr/bin/python3 /usr/local/bin/python",
      "pip config set --global global.break-system-packages true",
    ],
    { user: "root" },
  )
  // The first import lists the fonts, which takes seconds.
  .runCmd("python3 -c 'import matplotlib.pyplot'")
  .setStartCmd("exec python3 -P -m code_interpreter", waitForURL("http://127.0.0.1:49999/health"));

await Template.build(template, "code-interpreter-v1", { onBuildLogs: (entry) => console.error(entry.message) });
