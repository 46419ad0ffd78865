public class Child {
    public static void main(String[] args) throws Exception {
        java.net.InetAddress.getLocalHost();
        System.exit(new ProcessBuilder("echo", "42").inheritIO().start().waitFor());
    }
}
