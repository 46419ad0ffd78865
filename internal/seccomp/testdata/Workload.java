import java.net.InetAddress;
import java.net.NetworkInterface;
import java.net.ServerSocket;
import java.net.Socket;

public class Workload {
    public static void main(String[] args) throws Exception {
        InetAddress loopback = NetworkInterface.getByName("lo").getInetAddresses().nextElement();
        try (ServerSocket server = new ServerSocket(0, 1, loopback)) {
            try (Socket client = new Socket(loopback, server.getLocalPort())) {
                new ProcessBuilder("echo", "ok").start().getInputStream().transferTo(client.getOutputStream());
            }
            server.accept().getInputStream().transferTo(System.out);
        }
    }
}
