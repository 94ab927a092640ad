/*
 * usage: hit_timer REQUEST_IN_HEX
 *
 * Sends acmd one request again and again, with a pause of 2 ms after each reply. It prints {} after the first reply.
 * At a line of input, it prints how many later replies were a success, how many were not, and the longest wait.
 */
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define STATUS 2

int main(int argc, char **argv)
{
	struct sockaddr_un server = { AF_UNIX, "/run/ibacm-unix.sock" };
	struct pollfd input = { STDIN_FILENO, POLLIN };
	int connection = socket(AF_UNIX, SOCK_STREAM, 0), size = 0, hits = -1, refusals = 0;
	unsigned char request[1024], reply[1024];
	double longest = 0;

	if (argc != 2 || connect(connection, (struct sockaddr *)&server, sizeof(server)))
		return 2;
	while (sscanf(argv[1] + 2 * size, "%2hhx", &request[size]) == 1)
		size++;
	setlinebuf(stdout);
	do {
		struct timeval asked, answered, wait;

		gettimeofday(&asked, NULL);
		if (write(connection, request, size) != size || read(connection, reply, sizeof(reply)) <= STATUS)
			return 1;
		gettimeofday(&answered, NULL);
		timersub(&answered, &asked, &wait);
		if (reply[STATUS])
			refusals++;
		else if (++hits == 0)
			puts("{}");
		else if (wait.tv_sec + wait.tv_usec / 1e6 > longest)
			longest = wait.tv_sec + wait.tv_usec / 1e6;
	} while (!poll(&input, 1, 2));
	printf("{\"hits\": %d, \"refusals\": %d, \"longest_s\": %f}\n", hits, refusals, longest);
	return 0;
}
